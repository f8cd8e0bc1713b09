"""Keeps a peer's GPU memory mapped for as long as the peer lives, and no longer.

To write to a GPU of the same machine, UCX maps the peer's whole KV pool, and memory stays allocated
while any process maps it. By default UCX caches that mapping until this process exits, so a dead
peer's pool would never be freed. With its cache off, UCX opens the mapping for each copy and closes
it afterwards, which maps and unmaps gigabytes every time.

CUDA counts the opens of a handle in a context. So UCX's cache is turned off, and each peer's memory
is opened here once more: UCX's opens and closes then only change that count. Neither side can take
a mapping from the other, and whichever closes it last frees it. If an open fails here, writes are
still right, and only slower. UCX also holds one allocation of the first peer that it meets on a
GPU, until NIXL forgets that peer. tests/ranks/test_ucx_mappings.py holds UCX to all of this.
"""

import ctypes
import functools
import logging
import os
from collections.abc import Iterable
from typing import Any

log = logging.getLogger(__name__)

_CACHE = "UCX_CUDA_IPC_CACHE"
UCX_VARIABLES = {_CACHE: "n"}

_LAZY_ENABLE_PEER_ACCESS = 1
_Address = ctypes.c_uint64


class _Handle(ctypes.Structure):
    """CUipcMemHandle, which the driver takes by value."""

    _fields_ = (("opaque", ctypes.c_ubyte * 64),)


@functools.cache
def _driver() -> Any:
    """Its calls return 0 or an error's number, and need a context on the calling thread."""
    return ctypes.CDLL("libcuda.so.1")


def export(addresses: Iterable[int]) -> tuple[bytes, ...]:
    """The handles of the allocations that hold these addresses, for a peer's `Mappings`."""
    driver, handles = _driver(), []
    for address in addresses:
        base, size, handle = _Address(), ctypes.c_size_t(), _Handle()
        error = driver.cuMemGetAddressRange_v2(
            ctypes.pointer(base), ctypes.pointer(size), _Address(address)
        ) or driver.cuIpcGetMemHandle(ctypes.pointer(handle), base)
        if error:
            log.info("CUDA cannot share this worker's memory with a process: error %d", error)
        else:
            handles.append(bytes(handle))
    return tuple(handles)


class Mappings:
    """Of one peer's allocations. A user who turns UCX's cache on leaves all mapping to UCX."""

    def __init__(self, handles: Iterable[bytes]) -> None:
        if os.environ.get(_CACHE, "n").lower() in ("y", "yes", "on", "1"):
            handles = ()
        self._addresses = [address for handle in handles if (address := _hold(handle))]

    def close(self) -> None:
        """A copy that is still running has a count of its own, so this is safe at any time."""
        while self._addresses:
            _close(self._addresses.pop())


def _hold(handle: bytes) -> int | None:
    """UCX aborts if a handle that is open cannot be opened again, so that is tried first."""
    if len(handle) != ctypes.sizeof(_Handle) or (address := _open(handle)) is None:
        return None
    again = _open(handle)
    if again is not None:
        _close(again)
    if again == address:
        return address
    _close(address)
    log.warning("this CUDA driver does not count a mapping's users, so each write maps anew")
    return None


def _open(handle: bytes) -> int | None:
    address = _Address()
    error = _driver().cuIpcOpenMemHandle_v2(
        ctypes.pointer(address), _Handle.from_buffer_copy(handle), _LAZY_ENABLE_PEER_ACCESS
    )
    if error:  # As between GPUs that cannot reach each other, where UCX maps nothing either.
        log.debug("cannot map a peer's GPU memory: CUDA error %d", error)
    return None if error else address.value


def _close(address: int) -> None:
    if error := _driver().cuIpcCloseMemHandle(_Address(address)):
        log.warning("cannot unmap a peer's GPU memory: CUDA error %d", error)
