"""Checks of the Triton backend, which the tests run interpreted and `make gpu-check` on a GPU."""
