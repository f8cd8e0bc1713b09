"""HTTP in, sub-requests out, and their tokens merged into one answer. Internal."""
