"""One copy of the packed weights for all of a user's workers on a host.

The copy is a memory file with no path, so it ends with its last user, however that one ends. Each
user keeps it open, and a newcomer finds it among their descriptors in /proc. Only a complete copy
is sealed, and only a sealed one is used.
"""

import contextlib
import fcntl
import hashlib
import logging
import os
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kvrelay.kernels import pages
from kvrelay.kernels.cpu import _cpu
from kvrelay.kernels.cpu.rendezvous import FOLDER, open_private, try_lock

log = logging.getLogger(__name__)

_DIGEST_BYTES = 64
_SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | 0x10  # The last is F_SEAL_FUTURE_WRITE.
# How long to wait for a neighbour that is packing. It may be frozen.
_PATIENCE_S = 30.0
_SLOWEST_BYTES_PER_S = 50e6


class SharedWeights:
    """Whoever has the same `identity` must take the same matrices in the same order."""

    def __init__(self, identity: str, matrix_bytes: list[int]) -> None:
        build = os.stat(_cpu.__file__)
        key = repr((identity, matrix_bytes, build.st_size, build.st_mtime_ns))
        self._key = hashlib.sha256(key.encode()).hexdigest()[:32]
        self._name = f"kvrelay-weights-{self._key}"
        self._size = _DIGEST_BYTES + sum(map(pages.aligned, matrix_bytes))
        self._taken = _DIGEST_BYTES
        self._descriptor: int | None = None
        self.complete = False
        """Whether the matrices have been packed already."""
        self._find()

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Call `take` within this. Unless `complete`, fill the memory and call `publish`."""
        with contextlib.ExitStack() as turn:
            if not self.complete:
                self._wait_for_turn(turn)
            descriptor = self._descriptor
            if descriptor is None:
                descriptor = os.memfd_create(self._name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
                self._keep(descriptor)
                os.fchmod(descriptor, 0o600)
                os.ftruncate(descriptor, pages.whole_huge_pages(self._size))
            self._memory = pages.map_file(descriptor, writable=not self.complete)
            yield

    def take(self, size: int) -> NDArray[np.uint8]:
        start, self._taken = self._taken, self._taken + pages.aligned(size)
        return self._memory[start : start + size]

    def publish(self, digest: int) -> None:
        assert self._descriptor is not None
        self._memory[:_DIGEST_BYTES] = bytearray(digest.to_bytes(_DIGEST_BYTES))
        pages.make_read_only(self._memory)
        try:
            fcntl.fcntl(self._descriptor, fcntl.F_ADD_SEALS, _SEALS)
        except OSError as error:
            log.warning("this kernel cannot share the weights with other workers (%s)", error)
        self.complete = True

    @property
    def digest(self) -> int:
        """Of the tensors, as the worker that read and packed them computed it."""
        return int.from_bytes(self._memory[:_DIGEST_BYTES].tobytes())

    def _wait_for_turn(self, turn: contextlib.ExitStack) -> None:
        """Let a neighbour finish packing, so that workers that start together share too."""
        deadline_s = time.monotonic() + _PATIENCE_S + self._size / _SLOWEST_BYTES_PER_S
        try:
            locks = turn.enter_context(open_private(FOLDER / f"kvrelay-packing-{os.geteuid()}"))
            while not try_lock(locks, int(self._key[:15], 16)) and time.monotonic() < deadline_s:
                time.sleep(0.02)
        except OSError as error:
            log.warning("workers that start together cannot share their weights (%s)", error)
        self._find()

    def _find(self) -> None:
        for link in _own_descriptors():
            with contextlib.suppress(OSError):
                if self._is_copy(link) and self._adopt(link):
                    return

    def _is_copy(self, link: str) -> bool:
        return os.readlink(link) == f"/memfd:{self._name} (deleted)"

    def _adopt(self, link: str) -> bool:
        descriptor = os.open(link, os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK)
        try:
            # Since the link was read, its number may have come to mean another file.
            self.complete = (
                self._is_copy(f"/proc/self/fd/{descriptor}")
                and os.fstat(descriptor).st_uid == os.geteuid()
                and fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & _SEALS == _SEALS
            )
        finally:
            (self._keep if self.complete else os.close)(descriptor)
        return self.complete

    def _keep(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)


def _own_descriptors() -> Iterator[str]:
    """Of every process of this user."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if process.stat().st_uid == os.geteuid():
                yield from [f"{process}/fd/{number}" for number in os.listdir(process / "fd")]
