"""The worker that both roles run in. Internal.

A room passes through these in order:

    loop   the I/O: messages in and out, steps to the runner, writes to the mover
    core   the pure logic that both roles share
    role   what the core asks of the prefill or the decode role, and what it lends them

Beside that path, `service` starts and drains the process, `peers` tracks the other pool's workers,
`prefix_feed` shares routing hints among frontends, `observer` and `probes` report, and `ranks/`
runs tensor parallelism.
"""
