"""The role that computes prompts and sends their blocks. Internal.

`role` is its logic, `returns` takes back from decode what a prompt would compute again, and
`service` runs both in a worker.
"""
