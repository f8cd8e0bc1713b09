"""Sessions: a context that is sent in pieces. `kvrelay.state.sessions` stores them.

routes   takes a piece, and commits it before its client sees the end
turns    where a piece waits for those before it
context  the stored context and a piece -> a job, and the tokens that stay after it
"""
