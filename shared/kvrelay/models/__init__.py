"""Architectures and checkpoint loading. Internal."""
