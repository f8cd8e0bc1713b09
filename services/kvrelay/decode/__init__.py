"""The role that receives blocks and generates. Internal.

`intake` receives a prompt's blocks, `role` generates from them, and `service` runs both in a
worker.
"""
