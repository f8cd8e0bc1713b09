"""HTTP in, sub-requests out, and their tokens merged into one answer. Internal.

    body -> dialect -> Generation -> dispatch -> tokens -> events -> dialect's encoder -> reply

http/       the routes, and a generation's time on its connection
dialects/   a file for each API: it parses a body and encodes events
text/       conversations to tokens, and tokens to events
generation  the request and its events, in no API's terms
memory      the budget that all requests draw on
sessions/   a context that is sent in pieces
stored/     stored responses, and those that outlive their frontend
dispatch/   sends prompts to workers, and hears their tokens
telemetry/  metrics, traces and the page's data
"""
