"""The worker that both roles run in: a pure core, the loop that does its I/O, and its ranks."""
