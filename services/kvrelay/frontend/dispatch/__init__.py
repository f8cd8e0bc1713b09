"""Sends prompts to workers and hears their tokens, whatever fails on the way.

A request passes through these in order. All but the first are pure: they do no I/O and are told
the time.

    cluster      what the HTTP side calls; connects the rest to ZeroMQ, Redis and the clock
    dispatcher   passes each event to the part that decides it
    admission    takes or refuses a new request, with `accounts` for each tenant's limits
    request      a request, its sub-requests and their rooms; hands tokens to the listener
    placement    which rooms wait, and which are on workers; `pacing` holds floods back
    routing      which workers are best for a room

Beside that path, `retries` deals with rooms that fail, `roster` and `cache_map` hold what is known
of workers, `records` and `history` keep request records, and `prompt` has the types of the HTTP
side.
"""
