"""What processes say to each other. Pure. Internal.

messages       every control message
codec          a message's bytes
sampling       the sampling parameters that travel with a request
handoff        the states of a room between prefill and decode, as one table
capabilities   what a worker can do, and what a room needs
actions        what a pure core asks its I/O loop to do, and what it hears from the mover
"""
