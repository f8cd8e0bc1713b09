"""The frontend's HTTP side.

app       the routes, behind the keys of `access`
claims    gives a request its claim on the memory budget
body      receives a body, and picks which of the `lanes` parses it, with `json_body`
generate  submits a Generation, writes its reply, and watches for a disconnect
replies   the headers that every reply has; `request_ids` logs refusals and callers' ids
openapi   describes the routes

The routes other than a dialect's one POST are in `responses`, `sessions`, `tokenizing`, `pools` and
`page`.
"""
