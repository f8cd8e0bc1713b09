"""The role that computes prompts and sends their blocks. Internal."""
