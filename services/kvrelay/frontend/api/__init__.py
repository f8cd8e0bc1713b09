"""The frontend's HTTP side. A request passes through these files in order:

app       the routes, behind the keys of `access`
body      bytes -> JSON
schema    JSON -> typed fields, or a 400 that names one
job       fields -> prompts for the cluster, by way of `template` and `vocabulary`
grammar   `structured` and `tools` -> one llguidance grammar, which `trial` compiles in a child
exchange  submits the job, writes the response, and watches for a disconnect
answer    hears tokens and turns them into text, cut by `stops` and split up by `reader`
shapes    text -> OpenAI's JSON

A piece of a session comes in by `sessions`, waits in `turns`, and becomes a job in `context`.
"""
