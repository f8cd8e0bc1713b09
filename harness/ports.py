"""Ports for services that a test is about to start.

A port that the kernel picks can be picked again before the service has bound it. These lie below
the kernel's range, and each pytest worker has its own.
"""

import contextlib
import itertools
import os

from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.http import listen

_SPAN = 1000
_FIRST = 22000 + _SPAN * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 10)
_turns = itertools.count(os.getpid())


def free_port():
    for _ in range(_SPAN):
        port = _FIRST + next(_turns) % _SPAN
        with contextlib.suppress(StartupError), listen("127.0.0.1", port):
            return port
    raise AssertionError("no port is free")
