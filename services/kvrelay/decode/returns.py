"""The sending side of a return: write cached blocks, such as an answer's, to a prefill worker.

This is the half of protocol/handoff.py's table that sends. An offer holds no block, so a prefill
worker that never answers costs nothing. What has moved to the host tier is loaded before the offer.
Blocks are held from the grant until their writes end, and only while the streams can spare them.
Writes keep to the link's pace. Cached blocks are final, so no step waits for a return.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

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
from kvrelay.worker.pacing import Pacer
from kvrelay.worker.role import Engine

_TOMBSTONES = 16384


class _Move(NamedTuple):
    source: int
    target: int
    state: bool
    """Whether the block is part of a recurrent state."""


@dataclass(slots=True, eq=False)
class _Return:
    room: int
    prefill: Peer
    stretch: Stretch
    """What the cache had of the rows that were asked for."""
    state: State = State.QUEUED
    copy: int | None = None
    loads: int = 0
    """The host tier's copy that the offer waits for, and how many blocks it loads."""
    unwritten: list[_Move] = field(default_factory=list)
    """What is granted, and in no write yet. Each holds a reference to its source."""
    writes: int = 0
    """How many have been started."""
    in_flight: dict[int, Write] = field(default_factory=dict)
    """Writes by index. Each holds a reference to its sources."""

    def held(self) -> list[int]:
        writing = (block for write in self.in_flight.values() for block in write.sources)
        return [*writing, *(move.source for move in self.unwritten)]


class ReturnSender:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._pool = engine.scheduler.pool
        self._share = int(PEER_SHARE * self._pool.total)
        self._pacer = Pacer(engine.info.block_bytes, self._share)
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

    def on_written(self, event: Written, now_s: float) -> None:
        own = self._returns[event.room]
        write = own.in_flight.pop(event.index)
        self._pool.release(write.sources)
        self._pacer.on_end(write, now_s)
        if event.ok:
            self._engine.traffic.blocks_returned += len(write.sources)
        else:
            self._fire(own, Event.END)
        self._forget_if_idle(own)

    def on_peer_lost(self, peer_id: str, *, gone: bool) -> None:
        for own in self._to(peer_id):
            self._fire(own, Event.END)
        if gone:
            self._pacer.forget(peer_id)

    def advance(self, now_s: float) -> None:
        """Make the offers and start the writes that have become possible."""
        for own in list(self._returns.values()):
            if own.state is State.WRITING:
                self._write(own, now_s)
            elif not self._is_loading(own) and self._engine.peers.is_linked(own.prefill.id):
                self._fire(own, Event.RESERVED)

    def repeat(self) -> None:
        for own in self._returns.values():
            if own.state is not State.SETTLED:
                self._announce(own)

    def quarantined(self) -> Iterator[int]:
        for own in self._returns.values():
            if own.state is State.SETTLED:
                yield from own.held()

    def _on_ask(self, sender: Peer, ask: ReturnAsk, now_s: float) -> None:
        tier, most = self._engine.scheduler.tier, min(ask.most_blocks, self._share)
        asked = Stretch(self._engine.scheduler.footprint, ask.start, ask.keys)
        own = self._returns[ask.room] = _Return(ask.room, sender, asked.cached_part(tier, most))
        reachable = bool(own.stretch.keys) and self._engine.peers.track(sender, now_s)
        if reachable and not self._load(own):
            own.stretch = asked.cached_part(self._pool.keys, most)
        if not (reachable and own.stretch.keys):
            self._fire(own, Event.END)

    def _load(self, own: _Return) -> bool:
        """Have the host tier bring back its part of a return. False if there is no room for it."""
        tier, keys = self._engine.scheduler.tier, own.stretch.block_keys()
        lacking = sum(key not in self._pool.keys for key in keys)
        if not lacking:
            return True
        loading = sum(each.loads for each in self._returns.values() if self._is_loading(each))
        if lacking + loading > self._share or not self._streams_can_spare(tier.cost(keys)):
            return False
        found, _, own.copy = tier.acquire(keys, 0)
        own.loads = lacking
        self._pool.release(found)  # The copy has references of its own.
        return True

    def _is_loading(self, own: _Return) -> bool:
        return own.copy is not None and not self._engine.scheduler.tier.has_ended(own.copy)

    def _on_grant(self, own: _Return, grant: ReturnGrant) -> bool:
        """False if it is not of the offer's size."""
        keys = own.stretch.block_keys()
        if len(keys) != len(grant.blocks):
            return False
        wanted = [(at, target) for at, target in enumerate(grant.blocks) if target is not None]
        sources = self._pool.match(keys[at] for at, _ in wanted)
        if len(sources) < len(wanted) or not self._can_hold(sources, own.prefill):
            self._fire(own, Event.END)
            return True
        self._pool.retain(sources)
        kv = len(keys) - own.stretch.footprint.state_blocks
        own.unwritten = [
            _Move(source, target, state=at >= kv)
            for source, (at, target) in zip(sources, wanted, strict=True)
        ]
        self._fire(own, Event.GRANT)
        return True

    def _can_hold(self, sources: list[int], prefill: Peer) -> bool:
        """Whether the streams can spare these, and the peer stays within its share."""
        held = sum(len(own.held()) for own in self._to(prefill.id))
        taken = sum(self._pool.references[block] == 0 for block in sources)
        return len(sources) + held <= self._share and (not taken or self._streams_can_spare(taken))

    def _streams_can_spare(self, blocks: int) -> bool:
        """Whether a row stays free for each of them."""
        scheduler = self._engine.scheduler
        return self._pool.free - blocks >= len(scheduler.running) * scheduler.footprint.groups

    def _write(self, own: _Return, now_s: float) -> None:
        """Send as much as the link's pace allows. Give up if the streams need the rest."""
        peer_id = own.prefill.id
        allowed = self._pacer.allowance(peer_id, self._engine.peers.bytes_per_s(peer_id), now_s)
        for state, moves in groupby(own.unwritten[: max(0, allowed)], key=lambda move: move.state):
            sources, targets, _ = zip(*moves, strict=True)
            del own.unwritten[: len(sources)]
            write = Write(peer_id, own.room, own.writes, sources, targets, state)
            self._pacer.on_start(write, now_s)
            own.in_flight[write.index] = write
            own.writes += 1
            self._engine.outbox.do(write)
        if not own.unwritten:
            self._fire(own, Event.WRITTEN)
        elif not self._streams_can_spare(0):
            self._fire(own, Event.END)

    def _to(self, peer_id: str) -> list[_Return]:
        return [own for own in self._returns.values() if own.prefill.id == peer_id]

    def _fire(self, own: _Return, event: Event) -> None:
        if following := TRANSITIONS.get((own.state, event)):
            own.state = following
            if following is State.SETTLED:
                self._pool.release([move.source for move in own.unwritten])
                own.unwritten = []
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
