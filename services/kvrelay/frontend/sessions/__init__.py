"""Sessions: a context that is sent in pieces. `kvrelay.state.sessions` stores them.

locks    where a piece waits for those before it
context  the stored context and a piece -> a Generation, and the tokens that stay after it
"""
