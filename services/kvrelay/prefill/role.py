"""The sending side of the handoff: compute a prompt, write it as it goes, and seal it.

A room is queued, offered to decode when it gets its blocks, written from decode's grant on, sealed
with its first tokens, and settled when it ends. protocol/handoff.py has the table.

The first tokens go to the frontend only once decode has granted the room, and so has a seat for it.
A client thus does all of its waiting before its answer begins.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from kvrelay.prefill.returns import ReturnIntake
from kvrelay.protocol.actions import Landed, Write, Written
from kvrelay.protocol.handoff import PEER_SHARE, TRANSITIONS, Event, State
from kvrelay.protocol.messages import (
    Close,
    Failure,
    Grant,
    Handoff,
    Offer,
    Peer,
    PromptResult,
    Return,
    ReturnAsk,
    ReturnClose,
    ReturnGrant,
    Seal,
    Settle,
    Started,
    Submit,
)
from kvrelay.scheduling.sequence import Sequence
from kvrelay.scheduling.step import ChunkResult
from kvrelay.worker.pacing import Pacer
from kvrelay.worker.role import Engine

_REPEATED_OFFERS = 16
"""Offers repeated to each decode worker at a time. They take turns."""


@dataclass(slots=True, eq=False)
class _Room:
    id: int
    sequence: Sequence
    decode: Peer | None
    state: State = State.QUEUED
    prompt_result: PromptResult | None = None
    entries: list[int] = field(default_factory=list)
    """Where in the sequence's table the blocks are that have yet to be written, ascending."""
    targets: tuple[int, ...] = ()
    """Decode's blocks for those, and then for the recurrent state."""
    writes: int = 0
    """How many have been started."""
    in_flight: dict[int, Write] = field(default_factory=dict)
    """Writes by index. Each holds a reference to its sources, so they outlive the sequence."""


class PrefillRole:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # Rooms with blocks. A settled one stays until its last write has ended.
        self._rooms: dict[int, _Room] = {}
        self._queued: dict[int, _Room] = {}
        self._writing: dict[int, _Room] = {}
        share = max(1, int(PEER_SHARE * engine.scheduler.pool.total))
        self._pacer = Pacer(engine.info.block_bytes, share)
        self._returns = ReturnIntake(engine)

    def on_submit(self, submit: Submit, now_s: float) -> None:
        room = _Room(submit.room, Sequence(submit, submit.choices), submit.decode)
        self._queued[room.id] = room
        self._returns.add(room.sequence, now_s)

    def end(self, room: int, failure: Failure | None = None) -> None:
        ending = self._queued.pop(room, None) or self._rooms[room]
        if self._fire(ending, Event.END):
            self._returns.discard(room)
            self._engine.scheduler.remove(ending.sequence)
            self._engine.close_room(room, failure, ending.writes)
            self._forget_if_idle(ending)

    def cancel_choice(self, room: int, choice: int) -> None:
        """The choices share all of prefill's work, so one less saves nothing."""

    def on_handoff(self, sender: Peer, message: Handoff, now_s: float) -> bool:
        if not isinstance(message, Grant | Close):
            return False
        room = self._rooms.get(message.room) or self._queued.get(message.room)
        if room is None:
            # Whatever this room once wrote has ended, and the tombstone keeps it from starting.
            writes = self._engine.tombstones.setdefault(message.room, 0)
            self._engine.outbox.send(sender, Settle(message.room, writes))
        elif sender != room.decode:
            return False
        elif room.state is State.SETTLED:
            self._announce(room)
        elif isinstance(message, Close):
            self.end(room.id)
        elif room.state is State.OFFERED:
            return self._on_grant(room, message)
        return True

    def on_return(self, sender: Peer, message: Return, now_s: float) -> bool:
        if isinstance(message, ReturnAsk | ReturnGrant | ReturnClose):
            return False
        return self._returns.on_message(sender, message)

    def on_linked(self, peer_id: str) -> None:
        self._returns.on_linked()

    def on_transfer(self, event: Written | Landed, now_s: float) -> None:
        if isinstance(event, Landed):
            self._returns.on_landed(event)
            return
        room = self._rooms[event.room]
        write = room.in_flight.pop(event.index)
        self._engine.scheduler.pool.release(write.sources)
        self._pacer.on_end(write, now_s)
        if event.ok:
            self._engine.peers.on_write_done(write.peer_id, now_s)
            self._engine.traffic.blocks_sent += len(write.sources)
        else:
            self.end(room.id, Failure(room.id, "lost", f"a write to {write.peer_id} failed"))
        self._forget_if_idle(room)

    def on_peer_lost(self, peer_id: str, reason: str, *, gone: bool) -> None:
        self._returns.on_peer_lost(peer_id, gone=gone)
        for room in [*self._rooms.values(), *self._queued.values()]:
            if room.decode and room.decode.id == peer_id:
                self.end(room.id, Failure(room.id, "lost", reason))
        if gone:
            self._pacer.forget(peer_id)

    def on_admitted(self, sequence: Sequence) -> None:
        room = self._queued.pop(sequence.submit.room)
        self._rooms[room.id] = room
        self._fire(room, Event.RESERVED)

    def on_result(self, sequence: Sequence, result: ChunkResult) -> None:
        if sequence.remaining:
            return
        room = self._rooms[sequence.submit.room]
        room.prompt_result = sequence.finish_prompt(result.drawn)
        self._engine.scheduler.park(sequence)
        ends = room.decode is None or all(first.finish for first in room.prompt_result.firsts)
        due = ends or room.state is State.WRITING
        report = room.prompt_result if due else Started(room.id, computed=True)
        self._engine.outbox.report(self._engine.owners[room.id], report)
        if ends:
            self.end(room.id)

    def advance(self, now_s: float) -> None:
        self._returns.advance()
        for room in list(self._writing.values()):
            self._write(room, now_s)
            if room.prompt_result and not room.targets:
                self._fire(room, Event.WRITTEN)
                self._engine.scheduler.remove(room.sequence)

    def repeat(self, now_s: float) -> None:
        self._returns.repeat(now_s)
        offers: Counter[Peer | None] = Counter()
        for room in list(self._rooms.values()):
            if room.state is State.OFFERED and offers[room.decode] < _REPEATED_OFFERS:
                offers[room.decode] += 1
                self._rooms[room.id] = self._rooms.pop(room.id)
                self._announce(room)
            elif room.state is State.SEALED:
                self._announce(room)

    def waiting(self) -> int:
        return self._returns.waiting()

    def wants_blocks(self) -> bool:
        return False

    def transferring(self) -> int:
        return sum(
            room.prompt_result is not None and room.state is not State.SETTLED
            for room in self._rooms.values()
        )

    def quarantined(self) -> Iterator[int]:
        yield from self._returns.quarantined()
        for room in self._rooms.values():
            if room.state is State.SETTLED:
                for write in room.in_flight.values():
                    yield from write.sources

    def _on_grant(self, room: _Room, grant: Grant) -> bool:
        """False if it is not of the prompt's size."""
        footprint, length = self._engine.scheduler.footprint, len(room.sequence.tokens)
        entries = footprint.kept(length, range(grant.skip, footprint.rows(length)))
        if len(entries) + footprint.state_blocks != len(grant.blocks):
            return False
        room.entries, room.targets = entries, grant.blocks
        if room.prompt_result:
            self._engine.outbox.report(self._engine.owners[room.id], room.prompt_result)
        return self._fire(room, Event.GRANT)

    def _fire(self, room: _Room, event: Event) -> bool:
        """Take a room through the handoff's table. False if the event changes nothing."""
        following = TRANSITIONS.get((room.state, event))
        if following is None:
            return False
        room.state = following
        if following is State.WRITING:
            self._writing[room.id] = room
        else:
            self._writing.pop(room.id, None)
        self._announce(room)
        return True

    def _announce(self, room: _Room) -> None:
        """Tell decode the room's state. It is safe to repeat."""
        if room.decode is None:
            return
        if room.state is State.OFFERED:
            self._engine.outbox.send(room.decode, Offer(room.id))
        elif room.state is State.SEALED and room.prompt_result:
            self._engine.outbox.send(room.decode, Seal(room.id, room.writes, room.prompt_result))
        elif room.state is State.SETTLED:
            self._engine.outbox.send(room.decode, Settle(room.id, room.writes))

    def _write(self, room: _Room, now_s: float) -> None:
        """Send the blocks that are final, as far as the link's pace allows."""
        assert room.decode
        scheduler, sequence = self._engine.scheduler, room.sequence
        footprint, peer_id = scheduler.footprint, room.decode.id
        if room.prompt_result:
            final = len(room.entries)
        else:
            rows = sequence.computed // footprint.block_size
            final = bisect_left(room.entries, rows * footprint.groups)
        allowed = self._pacer.allowance(peer_id, self._engine.peers.bytes_per_s(peer_id), now_s)
        if (count := min(final, allowed)) > 0:
            sources = tuple(sequence.blocks[entry] for entry in room.entries[:count])
            del room.entries[:count]
            write = Write(peer_id, room.id, room.writes, sources, room.targets[:count])
            self._start(room, write, now_s)
        # The state is final only with the prompt's last token, and goes in one piece.
        state_is_due = room.prompt_result and room.targets and not room.entries
        if state_is_due and count < allowed:
            state = Write(peer_id, room.id, room.writes, sequence.state, room.targets, state=True)
            self._start(room, state, now_s)

    def _start(self, room: _Room, write: Write, now_s: float) -> None:
        count = len(write.sources)
        self._engine.scheduler.pool.retain(write.sources)
        self._pacer.on_start(write, now_s)
        room.in_flight[write.index] = write
        room.targets = room.targets[count:]
        room.writes += 1
        self._engine.outbox.do(write)

    def _forget_if_idle(self, room: _Room) -> None:
        if room.state is State.SETTLED and not room.in_flight:
            self._rooms.pop(room.id, None)
