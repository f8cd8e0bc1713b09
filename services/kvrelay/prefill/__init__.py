"""The role that computes prompts and sends their blocks. Internal.

`role` is all of its logic, and `service` runs that in a worker.
"""
