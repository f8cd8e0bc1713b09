"""The role that receives blocks and generates. Internal.

`intake` receives a prompt's blocks, `role` generates from them, `returns` sends cached blocks back
to prefill, and `service` runs them in a worker.
"""
