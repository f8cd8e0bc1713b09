"""Which transport UCX gives a write, read from the only place where it says so: its log.

NIXL has no call for this, and UCX cannot simply be denied TCP, which carries NIXL's notifications
even between two processes that copy each other's memory. With UCX_PROTO_INFO, UCX prints a table
when it first meets a kind of write, inside the call that starts it:

    | agent intra-node cfg#1                                          |
    | remote memory write by ucp_put*(multi) from host memory to host |
    |     0..2K | short     | tcp/lo                                  |
    | 2049..inf | zero-copy | cma/memory                              |

So the log goes to a file in memory. Whatever else is in it is passed on to ours.
"""

import ctypes
import functools
import logging
import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from kvrelay.runtime.errors import StartupError
from kvrelay.transport.names import combine

log = logging.getLogger(__name__)

_WRITES = re.compile(r"ucp_put\S* from (host|cuda)")
_ROW = re.compile(r"\|\s*(\d+)([KMGT]?)(?:\.\.\w+)?\s*\|.*\|([^|]*)\|$")
_TRANSPORT = re.compile(r"(?<![\w/:])(\w+)/")
_TABLE = re.compile(r"^(\[[^]]*\]\s*)*[|+]")
_MESSAGE = re.compile(r"UCX\s+(\w+)\s+(.*)")
_LEVELS = {"FATAL": logging.ERROR, "ERROR": logging.ERROR, "WARN": logging.WARNING}
_KEPT_BYTES = 1 << 20


def check_allocator() -> None:
    """UCX shares GPU memory by its allocation's IPC handle, which only cudaMalloc's memory has."""
    for variable in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        options = os.environ.get(variable, "").replace(" ", "")
        if found := re.search("expandable_segments:True|backend:cudaMallocAsync", options):
            raise StartupError(f"NIXL cannot share the KV pool with {found[0]} in {variable}")


@dataclass(frozen=True, slots=True)
class Choice:
    """What UCX printed about one call."""

    lines: list[str]

    def transport(self, *, gpu: bool, span_bytes: int) -> str | None:
        """For writes of this size from this kind of memory. None if it printed no such table."""
        found, reading = None, False
        for line in self.lines:
            if "cfg#" in line or " from " in line:
                writes = _WRITES.search(line)
                reading = writes is not None and (writes[1] == "cuda") == gpu
            elif reading and (row := _ROW.search(line)):
                # Rows ascend, so the last that starts at or below this size covers it.
                smallest = int(row[1]) << 10 * " KMGT".index(row[2] or " ")
                if smallest <= span_bytes:
                    found = combine(set(_TRANSPORT.findall(row[3])))
        return found


class UcxLog:
    """One for the process, as UCX has one log. It must exist before UCX is loaded."""

    def __init__(self) -> None:
        self._file = os.memfd_create("ucx-log")
        self._read_bytes = self._freed_bytes = 0
        self._lock = threading.Lock()
        self._libc = ctypes.CDLL(None)
        self.readable = "UCX_LOG_FILE" not in os.environ
        """False if the user has sent the log somewhere else."""
        self._table_level = logging.INFO if "UCX_PROTO_INFO" in os.environ else logging.DEBUG

    @contextmanager
    def configured(self, defaults: Mapping[str, str]) -> Iterator[None]:
        """Encloses the creation of an agent. A child process must not inherit these variables."""
        logged = {"UCX_LOG_FILE": f"/proc/self/fd/{self._file}", "UCX_PROTO_INFO": "y"}
        wanted = {**defaults, **(logged if self.readable else {})}
        added = {name: wanted[name] for name in wanted if name not in os.environ}
        os.environ.update(added)
        try:
            yield
        finally:
            for name in added:
                del os.environ[name]

    @contextmanager
    def watch(self) -> Iterator[Choice]:
        """Encloses one call into NIXL. The result is filled in afterwards."""
        with self._lock:
            self._read_tables()
            choice = Choice([])
            try:
                yield choice
            finally:
                choice.lines.extend(self._read_tables())

    def pass_on(self) -> None:
        with self._lock:
            self._read_tables()

    def _read_tables(self) -> list[str]:
        self._libc.fflush(None)
        unread_bytes = max(0, os.fstat(self._file).st_size - self._read_bytes)
        data = os.pread(self._file, unread_bytes, self._read_bytes)
        data = data[: data.rfind(b"\n") + 1]
        self._read_bytes += len(data)
        if self._read_bytes - self._freed_bytes > _KEPT_BYTES:
            # UCX goes on writing at its own offset, and the hole before that takes no memory.
            os.ftruncate(self._file, 0)
            self._freed_bytes = self._read_bytes
        tables = []
        for line in data.decode(errors="replace").splitlines():
            if _TABLE.match(line):
                tables.append(line.rstrip())
                log.log(self._table_level, "%s", line)
            elif message := _MESSAGE.search(line):
                log.log(_LEVELS.get(message[1], logging.INFO), "UCX: %s", message[2])
        return tables


@functools.cache
def ucx_log() -> UcxLog:
    return UcxLog()
