"""One small op interface and its backends. Internal."""
