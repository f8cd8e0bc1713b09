"""What transports are called. Any other name is UCX's own, such as cma, cuda_ipc or rc_mlx5."""

TCP, UNKNOWN = "tcp", "unknown"


def combine(transports: set[str]) -> str:
    """One name for a path whose parts use these."""
    if TCP in transports:
        return TCP
    if UNKNOWN in transports or not transports:
        return UNKNOWN
    return "+".join(sorted({part for name in transports for part in name.split("+")}))
