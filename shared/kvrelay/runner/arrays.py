"""Small arrays of int32, made and checked as quickly as a step needs them."""

import struct
from collections.abc import Sequence

import numpy as np

from kvrelay.kernels.ops import Indices


def indices(values: Sequence[int]) -> Indices:
    """Quicker than numpy's own conversion."""
    return np.frombuffer(bytearray(pack(values)), np.int32)


def pack(values: Sequence[int]) -> bytes:
    return struct.pack(f"{len(values)}i", *values)


def check(values: Indices, limit: int, problem: str) -> None:
    """Raise ValueError unless all are in range(limit)."""
    # Read as unsigned, a negative number is a large one.
    if values.view(np.uint32).max(initial=0) >= limit:
        raise ValueError(problem)
