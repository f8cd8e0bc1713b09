"""ZeroMQ for control messages, NIXL for KV blocks. Internal."""
