"""Host memory for the two big things, weights and KV blocks."""

import contextlib
import mmap

import numpy as np
from numpy.typing import NDArray

_HUGE_PAGE_BYTES = 2 << 20


def reserve(size: int) -> NDArray[np.uint8]:
    """Aligned zeros that take no memory until they are touched, and then take huge pages.

    A step streams through hundreds of megabytes; small pages would miss the TLB every 4 KB.
    """
    mapping = mmap.mmap(-1, size + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # A kernel may be built without huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE_BYTES
    return memory[start : start + size]


class Arena:
    """Hands out adjacent pieces, so that small arrays share huge pages.

    A slab returns to the system when no piece of it is left.
    """

    _SLAB_BYTES = 128 << 20
    _ALIGNMENT = 64

    def __init__(self) -> None:
        self._free: NDArray[np.uint8] = np.empty(0, np.uint8)

    def take(self, size: int) -> NDArray[np.uint8]:
        if size > self._SLAB_BYTES // 8:
            return reserve(size)
        if size > len(self._free):
            self._free = reserve(self._SLAB_BYTES)
        piece, self._free = self._free[:size], self._free[size + -size % self._ALIGNMENT :]
        return piece
