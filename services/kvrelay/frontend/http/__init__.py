"""The frontend's HTTP side.

app       the routes, behind the keys of `access`
body      reads a body as JSON, and picks the thread that parses it
generate  submits a Generation, writes its reply, and watches for a disconnect
replies   the headers that every reply has

The routes that no dialect owns are in `sessions`, `tokenizing`, `pools` and `page`.
"""
