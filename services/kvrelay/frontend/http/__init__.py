"""The frontend's HTTP side.

app       the routes, behind the keys of `access`
body      reads a body as JSON, and picks the thread that parses it
generate  submits a Generation, writes its reply, and watches for a disconnect
replies   the headers that every reply has; `request_ids` logs refusals and callers' ids
openapi   describes the routes

The routes other than a dialect's one POST are in `responses`, `sessions`, `tokenizing`, `pools` and
`page`.
"""
