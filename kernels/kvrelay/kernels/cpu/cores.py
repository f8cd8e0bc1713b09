"""Where the CPU workers of one host find each other, so that the busy ones use every core."""

import hashlib
import logging
import mmap
import os
from functools import cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvrelay.kernels.cpu.rendezvous import FOLDER, open_private, try_lock

log = logging.getLogger(__name__)

SLOTS = 64
_SLOT_BYTES = 8


class Slot(NamedTuple):
    """A worker's place among its neighbours, which is its own for as long as `slots` lives."""

    slots: NDArray[np.int64]
    own: int


@cache
def slot_of(pid: int) -> Slot | None:
    """A worker's models take turns, and must not take each other for neighbours."""
    return find_slot(FOLDER)


def find_slot(folder: Path) -> Slot | None:
    """Among the workers that have our user, affinity and cgroup."""
    try:
        group = f"{sorted(os.sched_getaffinity(0))} {Path('/proc/self/cgroup').read_text()}"
        name = f"kvrelay-cores-{os.geteuid()}-{hashlib.sha256(group.encode()).hexdigest()[:16]}"
        with open_private(folder / name) as file:
            # A page that is only promised would be a SIGBUS if the folder is full.
            os.posix_fallocate(file.fileno(), 0, SLOTS * _SLOT_BYTES)
            slot = _take_slot(file)
            # The mapping keeps the file open, and so its lock.
            return Slot(np.frombuffer(mmap.mmap(file.fileno(), 0), np.int64), slot)
    except OSError as error:
        message = "workers on this host cannot share its cores through %s (%s): set --threads"
        log.warning(message, folder, error)
        return None


def _take_slot(file: BinaryIO) -> int:
    for slot in range(SLOTS):
        if try_lock(file, slot):
            return slot
    raise OSError(f"there are more than {SLOTS}")
