"""The sending side of a return: write cached blocks, such as an answer's, to a prefill worker.

This is the half of protocol/handoff.py's table that sends. An offer holds no block, so a prefill
worker that never answers costs nothing. Blocks are held from its grant until their writes end, and
only if the streams can spare them. Cached blocks are final, so no step waits for a return.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from kvrelay.kv.stretch import Stretch
from kvrelay.protocol.actions import Write, Written
from kvrelay.protocol.handoff import PEER_SHARE, TRANSITIONS, Event, State
from kvrelay.protocol.messages import (
    Peer,
    ReturnAsk,
    ReturnClose,
    ReturnGrant,
    ReturnOffer,
    ReturnSeal,
    ReturnSettle,
)
from kvrelay.runtime.recent import Recent
from kvrelay.worker.role import Engine

_TOMBSTONES = 16384


@dataclass(slots=True, eq=False)
class _Return:
    room: int
    prefill: Peer
    stretch: Stretch
    """What the cache had of the rows that were asked for."""
    state: State = State.QUEUED
    writes: int = 0
    """How many have been started."""
    in_flight: dict[int, Write] = field(default_factory=dict)
    """Writes by index. Each holds a reference to its sources."""


class ReturnSender:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._pool = engine.scheduler.pool
        self._share = int(PEER_SHARE * self._pool.total)
        self._returns: dict[int, _Return] = {}
        """By room. A settled one stays until its last write has ended."""
        self._tombstones: Recent[int, int] = Recent(_TOMBSTONES)
        """Returns that must never start again, and how many writes each made."""

    def on_message(
        self, sender: Peer, message: ReturnAsk | ReturnGrant | ReturnClose, now_s: float
    ) -> bool:
        own = self._returns.get(message.room)
        if own is None:
            if isinstance(message, ReturnAsk) and message.room not in self._tombstones:
                self._on_ask(sender, message, now_s)
            else:
                writes = self._tombstones.setdefault(message.room, 0)
                self._engine.outbox.send(sender, ReturnSettle(message.room, writes))
        elif sender != own.prefill:
            return False
        elif own.state is State.SETTLED:
            self._announce(own)
        elif isinstance(message, ReturnClose):
            self._fire(own, Event.END)
        elif isinstance(message, ReturnGrant) and own.state is State.OFFERED:
            return self._on_grant(own, message)
        return True

    def on_written(self, event: Written) -> None:
        own = self._returns[event.room]
        write = own.in_flight.pop(event.index)
        self._pool.release(write.sources)
        if event.ok:
            self._engine.traffic.blocks_returned += len(write.sources)
        else:
            self._fire(own, Event.END)
        self._forget_if_idle(own)

    def on_linked(self, peer_id: str) -> None:
        for own in self._to(peer_id):
            self._fire(own, Event.RESERVED)

    def on_peer_lost(self, peer_id: str) -> None:
        for own in self._to(peer_id):
            self._fire(own, Event.END)

    def repeat(self) -> None:
        for own in self._returns.values():
            if own.state is not State.SETTLED:
                self._announce(own)

    def quarantined(self) -> Iterator[int]:
        for own in self._returns.values():
            if own.state is State.SETTLED:
                for write in own.in_flight.values():
                    yield from write.sources

    def _on_ask(self, sender: Peer, ask: ReturnAsk, now_s: float) -> None:
        asked = Stretch(self._engine.scheduler.footprint, ask.start, ask.keys)
        stretch = asked.cached_part(self._pool, min(ask.most_blocks, self._share))
        own = self._returns[ask.room] = _Return(ask.room, sender, stretch)
        if not (stretch.keys and self._engine.peers.track(sender, now_s)):
            self._fire(own, Event.END)
        elif self._engine.peers.is_linked(sender.id):
            self._fire(own, Event.RESERVED)

    def _on_grant(self, own: _Return, grant: ReturnGrant) -> bool:
        """False if it is not of the offer's size."""
        keys = own.stretch.block_keys()
        if len(keys) != len(grant.blocks):
            return False
        wanted = [(at, target) for at, target in enumerate(grant.blocks) if target is not None]
        sources = self._pool.match(keys[at] for at, _ in wanted)
        if len(sources) < len(wanted) or not self._can_spare(sources, own.prefill):
            self._fire(own, Event.END)
            return True
        self._fire(own, Event.GRANT)
        targets = [target for _, target in wanted]
        kv = sum(at < len(keys) - own.stretch.footprint.state_blocks for at, _ in wanted)
        self._write(own, sources[:kv], targets[:kv], state=False)
        self._write(own, sources[kv:], targets[kv:], state=True)
        self._fire(own, Event.WRITTEN)
        return True

    def _can_spare(self, sources: list[int], prefill: Peer) -> bool:
        """Whether holding these leaves a row for each stream, and the peer within its share."""
        scheduler, pool = self._engine.scheduler, self._pool
        held = (write for own in self._to(prefill.id) for write in own.in_flight.values())
        if len(sources) + sum(len(write.sources) for write in held) > self._share:
            return False
        taken = sum(pool.references[block] == 0 for block in sources)
        return not taken or pool.free - taken >= len(scheduler.running) * scheduler.footprint.groups

    def _write(self, own: _Return, sources: list[int], targets: list[int], *, state: bool) -> None:
        if sources:
            write = Write(own.prefill.id, own.room, own.writes, (*sources,), (*targets,), state)
            self._pool.retain(sources)
            own.in_flight[write.index] = write
            own.writes += 1
            self._engine.outbox.do(write)

    def _to(self, peer_id: str) -> list[_Return]:
        return [own for own in self._returns.values() if own.prefill.id == peer_id]

    def _fire(self, own: _Return, event: Event) -> None:
        if following := TRANSITIONS.get((own.state, event)):
            own.state = following
            self._announce(own)
            self._forget_if_idle(own)

    def _announce(self, own: _Return) -> None:
        """Tell prefill the return's state. It is safe to repeat."""
        if own.state is State.OFFERED:
            self._engine.outbox.send(own.prefill, ReturnOffer(own.room, own.stretch.end))
        elif own.state is State.SEALED:
            self._engine.outbox.send(own.prefill, ReturnSeal(own.room, own.writes))
        elif own.state is State.SETTLED:
            self._engine.outbox.send(own.prefill, ReturnSettle(own.room, own.writes))

    def _forget_if_idle(self, own: _Return) -> None:
        if own.state is State.SETTLED and not own.in_flight:
            self._returns.pop(own.room, None)
            self._tombstones[own.room] = own.writes
