"""Host memory for the two big things, weights and KV blocks."""

import contextlib
import ctypes
import mmap
import os

import numpy as np
from numpy.typing import NDArray

_HUGE_PAGE_BYTES = 2 << 20
_CACHE_LINE_BYTES = 64
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25

# Python's mmap can neither choose an address nor change a mapping's protection.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t


def aligned(size: int) -> int:
    return size + -size % _CACHE_LINE_BYTES


def whole_huge_pages(size: int) -> int:
    return size + -size % _HUGE_PAGE_BYTES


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


def map_file(descriptor: int, *, writable: bool) -> NDArray[np.uint8]:
    """Map a memory file, in huge pages if the kernel can (Linux 6.1 or newer)."""
    memory = reserve(os.fstat(descriptor).st_size)
    protection = mmap.PROT_READ | mmap.PROT_WRITE * writable
    flags = mmap.MAP_SHARED | _MAP_FIXED
    if _libc.mmap(*_extent(memory), protection, flags, descriptor, ctypes.c_long(0)) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    # Memory files get no huge pages by default, and a range with no page at all is not collapsed.
    memory[::_HUGE_PAGE_BYTES].sum()
    _libc.madvise(*_extent(memory), _MADV_COLLAPSE)
    return memory


def make_read_only(memory: NDArray[np.uint8]) -> None:
    _libc.mprotect(*_extent(memory), mmap.PROT_READ)


def _extent(memory: NDArray[np.uint8]) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    return ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(len(memory))


class Arena:
    """Hands out adjacent regions, so that small arrays share huge pages.

    A slab returns to the system when no region of it is left.
    """

    _SLAB_BYTES = 128 << 20

    def __init__(self) -> None:
        self._free: NDArray[np.uint8] = np.empty(0, np.uint8)

    def take(self, size: int) -> NDArray[np.uint8]:
        if size > self._SLAB_BYTES // 8:
            return reserve(size)
        if size > len(self._free):
            self._free = reserve(self._SLAB_BYTES)
        region, self._free = self._free[:size], self._free[aligned(size) :]
        return region
