"""The rules of the table of stored responses, and the table as one process keeps it. Pure.

A response is a log that only grows. Until it ends, one frontend holds a lease on it, and only a
write with that lease's ticket is taken. A lease that has lapsed stays good until another frontend
claims it, and from then on its writes are refused: a frontend that wakes changes nothing.

A write names the offset that it starts at, so it can be repeated when its reply is lost.

The table's *epoch* is drawn at its first write. If a log is missing, the epoch tells why: under
the same one it was deleted or evicted, and under another the table has lost its data.

`response_tables` keeps the same rules in Redis, and one test holds both to them.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from msgspec import Struct

LEASE_S = 1.5
UNCLAIMED_GRACE_S = 60
"""However short the TTL, a running response waits this long for a frontend to take it over."""

Outcome = Literal["ok", "cancel", "full", "behind", "lost", "gone"]
"""
ok      the write is in the log
cancel  it is, and a client has asked that the response end
full    there is no room: a new log was refused, and one that runs took the write and must end
behind  the log ends before the write's offset, so write again from its size
lost    the ticket is not the holder's
gone    the response was deleted or evicted
"""


class Write(Struct, frozen=True):
    name: str
    ticket: str
    epoch: str
    """That in which the log was last written. Empty for a new one."""
    at: int
    data: bytes
    ending_at: int | None = None
    """If this write ends the log, where its last line starts."""
    lease_s: float = LEASE_S


class Read(Struct, frozen=True):
    name: str
    epoch: str = ""
    at: int = 0
    """It counts only in `epoch`. In another, the whole log is read."""
    ending_only: bool = False
    """Whether the lines before an ended log's last may be left out."""


class Exchange(Struct, frozen=True):
    """Done in this order, as one atomic step."""

    writes: Sequence[Write] = ()
    reads: Sequence[Read] = ()
    claims: int = 0
    """The most lapsed leases to take."""
    ticket: str = ""
    """For those leases. No other exchange has it."""


class Reply(Struct, frozen=True):
    epoch: str
    written: Sequence[tuple[Outcome, int]]
    """For each write, with the size of its log."""
    read: Sequence[bytes | None]
    claimed: Sequence[tuple[str, bytes]]
    """Names, with their logs."""


class ResponseTable(Protocol):
    """Each call may raise StoreError."""

    async def exchange(self, exchange: Exchange) -> Reply: ...

    async def cancel(self, name: str) -> None:
        """Tell whoever holds the response, now or later, to end it."""

    async def delete(self, name: str) -> bool:
        """False if there was no such response."""


@dataclass(slots=True)
class _Lease:
    ticket: str
    lapses_s: float
    cancelled: bool = False


class MemoryTable:
    def __init__(self, epoch: str, ttl_s: float, budget_bytes: int) -> None:
        self._epoch = epoch
        self._ttl_s = ttl_s
        self._budget_bytes = budget_bytes
        self._bytes = 0
        self.logs: dict[str, bytearray] = {}
        self.leases: dict[str, _Lease] = {}
        self._ended: OrderedDict[str, tuple[float, int]] = OrderedDict()
        """When each expires, and where its last line starts. Oldest first."""

    def exchange(self, exchange: Exchange, now_s: float) -> Reply:
        while self._ended and next(iter(self._ended.values()))[0] <= now_s:
            self.delete(next(iter(self._ended)))
        self._make_room(0)
        written = [self._write(write, now_s) for write in exchange.writes]
        read = [self._read(read) for read in exchange.reads]
        lapsed = [name for name, lease in self.leases.items() if lease.lapses_s <= now_s]
        claimed = []
        for name in lapsed[: exchange.claims]:
            lease = self.leases[name]
            lease.ticket, lease.lapses_s = exchange.ticket, now_s + LEASE_S
            claimed.append((name, bytes(self.logs[name])))
        return Reply(self._epoch, written, read, claimed)

    def cancel(self, name: str) -> None:
        if lease := self.leases.get(name):
            lease.cancelled = True

    def delete(self, name: str) -> bool:
        self.leases.pop(name, None)
        self._ended.pop(name, None)
        log = self.logs.pop(name, None)
        self._bytes -= len(log or b"")
        return log is not None

    def _write(self, write: Write, now_s: float) -> tuple[Outcome, int]:
        name = write.name
        if name not in self.logs:
            if write.epoch == self._epoch:
                return "gone", 0
            if write.at:
                return "behind", 0
            if not self._make_room(len(write.data)):
                return "full", 0
            self.logs[name], self.leases[name] = bytearray(), _Lease(write.ticket, now_s)
        log, lease = self.logs[name], self.leases.get(name)
        if lease is None or lease.ticket != write.ticket:
            return "lost", len(log)
        lease.lapses_s = now_s + write.lease_s
        if write.at > len(log):
            return "behind", len(log)
        new = write.data[len(log) - write.at :]
        fits = not new or self._make_room(len(new))
        log += new
        self._bytes += len(new)
        if write.ending_at is not None:
            del self.leases[name]
            self._ended[name] = now_s + self._ttl_s, write.ending_at
            return "ok", len(log)
        return "cancel" if lease.cancelled else "ok" if fits else "full", len(log)

    def _read(self, read: Read) -> bytes | None:
        if (log := self.logs.get(read.name)) is None:
            return None
        if read.ending_only and read.name in self._ended:
            return bytes(log[self._ended[read.name][1] :])
        return bytes(log[read.at if read.epoch == self._epoch else 0 :])

    def _make_room(self, size_bytes: int) -> bool:
        """Evict ended responses, oldest first. What could never fit evicts none."""
        while self._ended and size_bytes <= self._budget_bytes < self._bytes + size_bytes:
            self.delete(next(iter(self._ended)))
        return self._bytes + size_bytes <= self._budget_bytes
