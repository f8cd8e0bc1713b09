"""The receiving side of the handoff: grant blocks, and hold them until no write can touch them.

A room expects prefill's offer, waits for blocks and a seat in the batch, is granted them, and is
delivered once its seal and all its writes are in. protocol/handoff.py has the table.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from kvrelay.protocol.actions import ExpectWrite, Landed
from kvrelay.protocol.handoff import (
    IN_QUARANTINE,
    OVERTAKING_SHARE,
    PEER_SHARE,
    TRANSITIONS,
    Event,
    State,
)
from kvrelay.protocol.messages import (
    Close,
    Failure,
    Grant,
    Offer,
    Peer,
    PromptResult,
    Seal,
    Settle,
    Submit,
)
from kvrelay.runtime.recent import Recent
from kvrelay.scheduling.sequence import Sequence
from kvrelay.scheduling.shares import FairQueue
from kvrelay.worker.role import Engine

EARLY_OFFER_S = 5.0
"""How long an offer that overtook its Submit is kept. Prefill repeats it, so forgetting is safe."""
_EARLY_OFFERS = 4096
_RECEIVING = (State.GRANTED, State.LANDING)


@dataclass(slots=True, eq=False)
class _Room:
    id: int
    sequence: Sequence
    prefill: Peer
    state: State = State.EXPECTING
    grant: Grant | None = None
    blocks: int = 0
    """How many it holds once it is granted."""
    writes: int | None = None
    """How many prefill started. None until its seal or settlement says so."""
    landed: set[int] = field(default_factory=set)
    """The indices of the writes that are in our memory."""
    prompt_result: PromptResult | None = None


class Intake:
    def __init__(self, engine: Engine, deliver: Callable[[Sequence, PromptResult], None]) -> None:
        """`deliver` takes over each prompt whose KV is complete, with its blocks."""
        self._engine = engine
        self._deliver = deliver
        self._rooms: dict[int, _Room] = {}
        self._waiting: FairQueue[Sequence] = FairQueue()
        """The prompts of the rooms that are offered and not granted."""
        self._granted: dict[int, _Room] = {}
        """The rooms that hold blocks, quarantined ones too."""
        self._withheld: dict[int, _Room] = {}
        """Those whose blocks the host tier is still copying. Prefill is told of its grant later."""
        self._early_s: Recent[tuple[Peer, int], float] = Recent(_EARLY_OFFERS)
        """When each offer came that has no Submit yet, by (sender, room)."""

    def expect(self, submit: Submit, prefill: Peer) -> None:
        room = _Room(submit.room, Sequence(submit, submit.choices), prefill)
        self._rooms[room.id] = room
        if self._early_s.pop((prefill, room.id), None) is not None:
            self._fire(room, Event.OFFER)

    def end(self, room: int) -> None:
        if room in self._rooms:
            self._fire(self._rooms[room], Event.END)

    def on_message(self, sender: Peer, message: Offer | Seal | Settle, now_s: float) -> bool:
        room = self._rooms.get(message.room)
        if room is None:
            known = message.room in self._engine.tombstones or message.room in self._engine.owners
            if isinstance(message, Offer) and not known:
                self._early_s[sender, message.room] = now_s
            elif not isinstance(message, Settle):
                self._engine.outbox.send(sender, Close(message.room))
        elif sender != room.prefill:
            return False
        elif isinstance(message, Offer):
            self._fire(room, Event.OFFER)
        elif isinstance(message, Settle):
            self._fire(room, Event.SETTLE, message.writes)
        elif self._is_valid(room, message.prompt_result):
            room.prompt_result = message.prompt_result
            self._fire(room, Event.SEAL, message.writes)
        else:
            return False
        return True

    def on_landed(self, event: Landed) -> None:
        room = self._granted.get(event.room)
        if room and room.prefill.id == event.peer_id:
            room.landed.add(event.index)
            self._check_landed(room)

    def on_peer_lost(self, peer_id: str, reason: str, *, gone: bool) -> None:
        for room in [room for room in self._rooms.values() if room.prefill.id == peer_id]:
            self._engine.close_room(room.id, Failure(room.id, "lost", reason))
            self._fire(room, Event.END)
            if gone:
                self._fire(room, Event.GONE)

    def grant(self) -> None:
        """Serve offers in their fair order, while there are blocks and seats for them."""
        self._send_withheld()
        while self._waiting and (room := self._reserve_next()):
            sequence, footprint = room.sequence, self._engine.scheduler.footprint
            length = len(sequence.tokens)
            rows = range(sequence.published, footprint.rows(length))
            targets = tuple(sequence.blocks[entry] for entry in footprint.kept(length, rows))
            room.grant = Grant(room.id, rows.start, targets + sequence.state)
            self._waiting.charge(sequence.share, len(sequence.choices))
            self._fire(room, Event.RESERVED)

    def repeat(self, now_s: float) -> None:
        for room in self._granted.values():
            self._announce(room)
        while self._early_s and now_s - next(iter(self._early_s.values())) > EARLY_OFFER_S:
            self._early_s.popitem(last=False)

    def waiting(self) -> int:
        return len(self._rooms) - len(self._granted)

    def has_offers(self) -> bool:
        return bool(self._waiting)

    def transferring(self) -> int:
        return sum(room.state in _RECEIVING for room in self._granted.values())

    def quarantined(self) -> Iterator[int]:
        for room in self._granted.values():
            if room.state in IN_QUARANTINE:
                yield from room.sequence.held()

    def _send_withheld(self) -> None:
        withheld, self._withheld = self._withheld, {}
        for room in withheld.values():
            if room.state is State.GRANTED:
                self._announce(room)

    def _reserve_next(self) -> _Room | None:
        scheduler = self._engine.scheduler
        seats, total = scheduler.seats, scheduler.pool.total
        # For each prefill worker: the blocks granted to it, and those of its largest room.
        reserved: Counter[str] = Counter()
        largest: Counter[str] = Counter()
        for held in self._granted.values():
            reserved[held.prefill.id] += held.blocks
            largest[held.prefill.id] = max(largest[held.prefill.id], held.blocks)
        passed_over: set[str] = set()

        def passes(sequence: Sequence) -> bool:
            room = self._rooms[sequence.submit.room]
            if (peer_id := room.prefill.id) in passed_over:
                return True
            share = max(PEER_SHARE * total, largest[peer_id] + OVERTAKING_SHARE * total)
            over_share = reserved[peer_id] and reserved[peer_id] + room.blocks > share
            # No grant before the link is up: only the end of a link can prove that a peer is gone.
            if over_share or not self._engine.peers.is_linked(peer_id):
                passed_over.add(peer_id)
            return peer_id in passed_over

        for sequence in seats.contenders(self._waiting, passes, scheduler.blocker):
            if scheduler.reserve(sequence, len(sequence.choices), seats.held.total, receives=True):
                return self._rooms[sequence.submit.room]
        return None

    def _fire(self, room: _Room, event: Event, writes: int | None = None) -> None:
        """Take a room through the handoff's table, and do what its new state calls for."""
        following = TRANSITIONS.get((room.state, event))
        if following is None:
            return
        self._waiting.discard(room.sequence)
        room.state = following
        if writes is not None:
            room.writes = writes
        self._announce(room)
        if following is State.WAITING:
            self._enqueue(room)
        elif following is State.GRANTED:
            self._granted[room.id] = room
        elif following is State.LANDING:
            self._engine.outbox.do(ExpectWrite())
            self._check_landed(room)
        elif following in IN_QUARANTINE:
            self._engine.scheduler.seats.leave(room.sequence)
            self._engine.close_room(room.id)
            self._check_landed(room)
        else:
            self._finish(room)

    def _enqueue(self, room: _Room) -> None:
        sequence, footprint = room.sequence, self._engine.scheduler.footprint
        length, choices = len(sequence.tokens), len(sequence.choices)
        room.blocks = footprint.count_kept(length, range(footprint.rows(length, choices)))
        room.blocks += 2 * choices * footprint.state_blocks
        self._waiting.add(sequence, sequence.share, sequence.urgency, source=room.prefill.id)

    def _announce(self, room: _Room) -> None:
        """Tell prefill the room's state. It is safe to repeat."""
        if room.state is State.GRANTED and room.grant:
            if self._engine.scheduler.awaits_copies(room.sequence):
                self._withheld[room.id] = room
            else:
                self._engine.outbox.send(room.prefill, room.grant)
        elif room.state in (State.QUARANTINED, State.DELIVERED, State.RELEASED):
            self._engine.outbox.send(room.prefill, Close(room.id))

    def _check_landed(self, room: _Room) -> None:
        if room.writes is not None and len(room.landed) >= room.writes:
            self._fire(room, Event.LANDED)

    def _finish(self, room: _Room) -> None:
        del self._rooms[room.id]
        self._granted.pop(room.id, None)
        if room.state is State.DELIVERED:
            assert room.grant and room.prompt_result
            self._engine.traffic.blocks_received += len(room.grant.blocks)
            self._deliver(room.sequence, room.prompt_result)
        else:
            self._engine.scheduler.remove(room.sequence)
            self._engine.close_room(room.id)

    def _is_valid(self, room: _Room, prompt_result: PromptResult) -> bool:
        """Whether a seal has one valid first token for each of the room's choices."""
        choices = tuple(first.choice for first in prompt_result.firsts)
        return choices == room.sequence.choices and all(
            first.token.id < self._engine.info.vocab_size for first in prompt_result.firsts
        )
