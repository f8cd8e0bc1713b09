"""The background responses that this frontend holds or follows. Pure.

The caller makes one exchange with the table at a time: `next_exchange`, then `on_reply` or
`on_failure`. After each it takes the orders, and wakes the readers of the copies that changed.

Contract:
- A reader sees a line only once the table has it. Whoever takes the response over therefore goes
  on from a log that holds all that any client has seen, whether or not its workers would have
  drawn the same tokens again.
- No clock decides who holds a response. The table does, and a holder learns it when it writes.
- A holder that finds the table emptied writes its whole log again.
"""

from dataclasses import dataclass, field
from typing import Literal

from kvrelay.frontend.stored import log
from kvrelay.state.responses import LEASE_S, Exchange, Outcome, Read, Reply, Write

RENEW_S = 0.1
"""How often a lease is written. With a reader on this frontend, new lines go at once."""
RESTORE_WAIT_S = 2 * LEASE_S
"""How long readers wait for the holder to write a log again into a table that was emptied."""

Loss = Literal["gone", "full", "unreachable"]


@dataclass(slots=True, eq=False, weakref_slot=True)
class Copy:
    """As much of a log as the table is known to have had."""

    name: str
    data: bytearray = field(default_factory=bytearray)
    epoch: str = ""
    """That in which the table was last seen to hold all of `data`."""
    readers: int = 0
    lease: "Lease | None" = None
    loss: Loss | None = None
    """Why it will never grow again, although it has not ended."""
    missing_since_s: float | None = None


@dataclass(slots=True, eq=False)
class Lease:
    """The right to add to a log. Once that is lost, what is added goes nowhere."""

    copy: Copy
    ticket: str
    stored: int
    """How much of the copy the table has. Less than all only after the table has lost data."""
    pending: bytearray = field(default_factory=bytearray)
    """The lines after the copy's."""
    ending_at: int | None = None
    written_s: float = float("-inf")
    grown_s: float | None = None
    """When a write last had lines in it."""

    def append(self, entry: log.Entry) -> None:
        if self.ending_at is None:
            if isinstance(entry, log.Ending):
                self.ending_at = len(self.copy.data) + len(self.pending)
            self.pending += log.line(entry)


@dataclass(frozen=True, slots=True)
class Order:
    """
    resume  the lease is new: go on from its copy
    cancel  end the response, and likewise for `full`. Both repeat until it has ended
    drop    the lease is over: stop generating
    """

    kind: Literal["resume", "cancel", "full", "drop"]
    lease: Lease


class Keeper:
    def __init__(self, own_id: str, keep_alive_s: float) -> None:
        self._own_id = own_id
        self._keep_alive_s = keep_alive_s
        self._tickets = 0
        self.copies: dict[str, Copy] = {}
        """Those with a lease or a reader."""
        self._asked: tuple[list[Lease], list[Copy], str] = [], [], ""
        """The writes, the reads and the ticket of the exchange under way."""
        self._orders: list[Order] = []
        self._changed: dict[Copy, None] = {}

    # From the HTTP side.

    def create(self, name: str, head: bytes) -> Lease:
        """A lease on a new response. Nothing is written before `hold`."""
        return Lease(Copy(name), self._new_ticket(), stored=0, pending=bytearray(head))

    def hold(self, lease: Lease) -> None:
        self.copies[lease.copy.name], lease.copy.lease = lease.copy, lease

    def follow(self, name: str) -> Copy:
        """`unfollow` must follow."""
        copy = self.copies.setdefault(name, Copy(name))
        copy.readers += 1
        return copy

    def unfollow(self, copy: Copy) -> None:
        copy.readers -= 1
        self._forget_if_unused(copy)

    def give_up(self, lease: Lease) -> None:
        """Stop renewing a lease. It lapses, and another frontend takes the response over."""
        if lease.copy.lease is lease:
            lease.copy.lease = None
            self._orders.append(Order("drop", lease))
            self._forget_if_unused(lease.copy)

    # With the table.

    @property
    def leases(self) -> list[Lease]:
        return [copy.lease for copy in self.copies.values() if copy.lease]

    def next_exchange(self, now_s: float, claims: int) -> Exchange:
        leases = [lease for lease in self.leases if self._is_due(lease, now_s)]
        copies = [copy for copy in self.copies.values() if not copy.lease]
        self._asked = leases, copies, self._new_ticket()
        writes = [self._write(lease, now_s, LEASE_S) for lease in leases]
        reads = [Read(copy.name, copy.epoch, len(copy.data)) for copy in copies]
        return Exchange(writes, reads, claims, self._asked[2])

    def hand_back(self, now_s: float) -> Exchange:
        """The last exchange, which needs no reply. It lets every lease lapse at once."""
        writes = [self._write(lease, now_s, 0) for lease in self.leases if lease.copy.data]
        for lease in self.leases:
            self.give_up(lease)
        return Exchange(writes)

    def on_reply(self, reply: Reply, now_s: float) -> None:
        leases, copies, ticket = self._asked
        for lease, (outcome, size) in zip(leases, reply.written, strict=True):
            if lease.copy.lease is lease:
                self._on_written(lease, outcome, size, reply.epoch)
        for copy, data in zip(copies, reply.read, strict=True):
            self._on_read(copy, data, reply.epoch, now_s)
        for name, data in reply.claimed:
            self._on_claimed(name, data, ticket, reply.epoch)

    def on_failure(self) -> None:
        """Running responses go on, and their readers wait. What has yet to begin is refused."""
        leases, copies, _ = self._asked
        for copy in [*(lease.copy for lease in leases), *copies]:
            if not copy.data:
                self._lose(copy, "unreachable")

    # What the events have led to. Each call returns what is new since the last.

    def take_orders(self) -> list[Order]:
        orders, self._orders = self._orders, []
        return orders

    def take_changed(self) -> list[Copy]:
        changed, self._changed = self._changed, {}
        return list(changed)

    def _is_due(self, lease: Lease, now_s: float) -> bool:
        urgent = lease.copy.readers or lease.ending_at is not None
        return bool(lease.pending and urgent) or now_s - lease.written_s >= RENEW_S

    def _write(self, lease: Lease, now_s: float, lease_s: float) -> Write:
        if lease.pending or lease.grown_s is None:
            lease.grown_s = now_s
        elif now_s - lease.grown_s >= self._keep_alive_s:
            lease.append(log.Waiting())
            lease.grown_s = now_s
        copy, lease.written_s = lease.copy, now_s
        data = bytes(copy.data[lease.stored :] + lease.pending)
        at, ending_at = lease.stored, lease.ending_at
        return Write(copy.name, lease.ticket, copy.epoch, at, data, ending_at, lease_s)

    def _on_written(self, lease: Lease, outcome: Outcome, size: int, epoch: str) -> None:
        copy = lease.copy
        if outcome == "lost":
            self.give_up(lease)
        elif outcome == "gone" or (outcome == "full" and not size):
            self._lose(copy, outcome)
        elif outcome == "behind":
            lease.stored = size
        else:
            if confirmed := size - len(copy.data):
                copy.data += lease.pending[:confirmed]
                del lease.pending[:confirmed]
                self._changed[copy] = None
            copy.epoch, lease.stored = epoch, size
            if lease.ending_at is None:
                if outcome != "ok":
                    self._orders.append(Order(outcome, lease))
            elif not lease.pending:
                self.give_up(lease)

    def _on_read(self, copy: Copy, data: bytes | None, epoch: str, now_s: float) -> None:
        if data is None:
            if copy.missing_since_s is None:
                copy.missing_since_s = now_s
            emptied = copy.data and copy.epoch != epoch
            if not emptied or now_s - copy.missing_since_s > RESTORE_WAIT_S:
                self._lose(copy, "gone")
            return
        copy.missing_since_s = None
        if copy.epoch != epoch:
            self._merge(copy, data, epoch)
        elif data:
            copy.data += data
            self._changed[copy] = None

    def _on_claimed(self, name: str, data: bytes, ticket: str, epoch: str) -> None:
        if copy := self.copies.get(name):
            if copy.lease:  # This frontend's own has lapsed, and its ticket is now void.
                self.give_up(copy.lease)
            self._merge(copy, data, epoch)
        if copy is None or copy.loss:
            copy = Copy(name, bytearray(data), epoch)
        lease = Lease(copy, ticket, stored=len(data))
        if log.read_ending(copy.data):  # The table was emptied, and has an earlier state again.
            lease.ending_at = copy.data.rfind(b"\n", 0, -1) + 1
        else:
            self._orders.append(Order("resume", lease))
        self.hold(lease)

    def _merge(self, copy: Copy, whole: bytes, epoch: str) -> None:
        """A table that was emptied may have been filled again by a holder that was out of date."""
        if whole.startswith(copy.data):
            copy.data += whole[len(copy.data) :]
            copy.epoch = epoch
            self._changed[copy] = None
        elif not copy.data.startswith(whole):
            self._lose(copy, "gone")

    def _lose(self, copy: Copy, loss: Loss) -> None:
        copy.loss, self._changed[copy] = loss, None
        if copy.lease:
            self.give_up(copy.lease)
        self._forget_if_unused(copy)

    def _forget_if_unused(self, copy: Copy) -> None:
        unused = copy.loss or not (copy.lease or copy.readers)
        if unused and self.copies.get(copy.name) is copy:
            del self.copies[copy.name]

    def _new_ticket(self) -> str:
        self._tickets += 1
        return f"{self._own_id}:{self._tickets}"
