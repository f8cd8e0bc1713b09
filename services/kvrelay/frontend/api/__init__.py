"""The frontend's HTTP side. A request passes through these files in order:

app       the routes, behind the keys of `access`
body      bytes -> JSON
schema    JSON -> typed fields, within `limits`, or a 400 from `responses` that names one
job       fields -> prompts for the cluster, by way of the `model`'s `template` and `vocabulary`
exchange  submits the job, writes the response, and watches for a disconnect
answer    hears tokens and turns them into text, cut by `stops`
shapes    text -> OpenAI's JSON

structure/ adds structured output, tool calls and reasoning to that path. sessions/ adds a context
that is sent in pieces. The other routes are in `tokenizing`, `pools` and `page`.
"""
