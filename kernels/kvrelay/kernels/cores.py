"""Where the CPU workers of one host find each other, so that the busy ones use every core."""

import fcntl
import hashlib
import logging
import mmap
import os
import struct
from pathlib import Path

import numpy as np

from kvrelay.kernels import _cpu

log = logging.getLogger(__name__)

SLOTS = 64
_SLOT_BYTES = 8


def share_cores(queue: _cpu.Queue, cores: int, folder: Path = Path("/dev/shm")) -> None:
    """From now on, divide `cores` with the queues that have our user, affinity and cgroup."""
    try:
        group = f"{sorted(os.sched_getaffinity(0))} {Path('/proc/self/cgroup').read_text()}"
        name = f"kvrelay-cores-{os.geteuid()}-{hashlib.sha256(group.encode()).hexdigest()[:16]}"
        with open(folder / name, "a+b", opener=_open_private) as file:
            file.truncate(SLOTS * _SLOT_BYTES)
            slot = _take_slot(file.fileno())
            # The mapping keeps the file open, and so the slot ours, for as long as the queue lives.
            slots = np.frombuffer(mmap.mmap(file.fileno(), 0), np.int64)
    except OSError as error:
        log.warning("workers on this host cannot share its cores (%s): set --threads", error)
    else:
        queue.share_cores(slots, slot, cores)


def _open_private(path: str, flags: int) -> int:
    descriptor = os.open(path, flags | os.O_NOFOLLOW, 0o600)
    if os.fstat(descriptor).st_uid != os.geteuid():
        os.close(descriptor)
        raise PermissionError(f"{path} is another user's")
    return descriptor


def _take_slot(descriptor: int) -> int:
    for slot in range(SLOTS):
        lock = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, slot, 1, 0)
        try:
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, lock)
        except BlockingIOError:
            continue
        return slot
    raise OSError(f"there are more than {SLOTS}")
