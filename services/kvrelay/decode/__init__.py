"""The role that receives blocks and generates. Internal."""
