"""Small files through which one user's workers on a host coordinate."""

import fcntl
import os
import struct
from pathlib import Path
from typing import BinaryIO

FOLDER = Path("/dev/shm")


def open_private(path: Path) -> BinaryIO:
    return open(path, "a+b", opener=_open_own)


def try_lock(file: BinaryIO, byte: int) -> bool:
    """Lock one byte, which need not exist, until the file and its mappings are closed."""
    lock = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0)
    try:
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, lock)
    except BlockingIOError:
        return False
    return True


def _open_own(path: str, flags: int) -> int:
    descriptor = os.open(path, flags | os.O_NOFOLLOW, 0o600)
    if os.fstat(descriptor).st_uid != os.geteuid():
        os.close(descriptor)
        raise PermissionError(f"{path} is another user's")
    return descriptor
