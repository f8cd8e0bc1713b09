"""The receiving side of a return: take from decode's cache what a prompt would compute again.

A conversation's last answer has its KV on decode alone. It is asked for when the next turn is here,
so an answer that has no next turn costs nothing, and the blocks that it lands in are those that
the prompt would have taken anyway. They enter the prefix cache, and the prompt then joins the
scheduler's queue like any other. Whatever goes wrong, it joins that queue without them.

A return is a handoff in the other direction, and this is the half of protocol/handoff.py's table
that receives: it expects decode's offer, waits for the link, grants blocks, and holds those until
no write can touch them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from kvrelay.kv.footprint import blocks_for
from kvrelay.kv.stretch import Stretch
from kvrelay.protocol.actions import ExpectWrite, Landed
from kvrelay.protocol.capabilities import RETURNS
from kvrelay.protocol.handoff import IN_QUARANTINE, PEER_SHARE, TRANSITIONS, Event, State
from kvrelay.protocol.messages import (
    Peer,
    ReturnAsk,
    ReturnClose,
    ReturnGrant,
    ReturnOffer,
    ReturnSeal,
    ReturnSettle,
)
from kvrelay.scheduling.sequence import Sequence
from kvrelay.worker.pacing import FLIGHT_S
from kvrelay.worker.role import Engine, ReturnOutcome

PATIENCE_S = 1.0
"""A prompt is computed once its return has taken this long, plus twice the time that the link
should need for the granted blocks. One lost message fits into it."""
MOST_RETURNS = 256
"""At a time. Further prompts are computed."""


@dataclass(slots=True, eq=False)
class _Return:
    room: int
    """That of the prompt which asked for it."""
    decode: Peer
    stretch: Stretch
    """The rows that were asked for, and from decode's offer on those that it has."""
    cached: Stretch
    """The rows before those."""
    asked_s: float
    prompts: dict[int, Sequence]
    """By room: its own, and others that lack the same first row. Empty once they have gone on."""
    state: State = State.EXPECTING
    grant: ReturnGrant | None = None
    targets: dict[bytes, int] = field(default_factory=dict)
    """The granted blocks, by the key that each will be cached under."""
    moving_s: float = 0.0
    """How long the link should take for those."""
    copy: int | None = None
    """The host tier's copy of what the targets held. Decode is told of the grant after it."""
    kept: list[int] = field(default_factory=list)
    """Cached blocks of the same prefix, held so that the targets do not evict them."""
    writes: int | None = None
    """How many decode started. None until its seal or settlement says so."""
    landed: set[int] = field(default_factory=set)


class ReturnIntake:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._pool = engine.scheduler.pool
        self._share = int(PEER_SHARE * self._pool.total)
        self._returns: dict[int, _Return] = {}

    def add(self, prompt: Sequence, now_s: float) -> None:
        """Put a prompt into the scheduler's queue, at once or when a return has ended."""
        if not self._await_return(prompt, now_s):
            self._engine.scheduler.add(prompt)

    def discard(self, room: int) -> None:
        """Forget a room's prompt, if it waits here."""
        for each in list(self._returns.values()):
            if each.prompts.pop(room, None) and not each.prompts:
                self._give_up(each, "aborted")
        self._grant_waiting()

    def on_message(self, sender: Peer, message: ReturnOffer | ReturnSeal | ReturnSettle) -> bool:
        own = self._returns.get(message.room)
        if own is None:
            if not isinstance(message, ReturnSettle):
                self._engine.outbox.send(sender, ReturnClose(message.room))
        elif sender != own.decode:
            return False
        elif isinstance(message, ReturnSeal):
            self._fire(own, Event.SEAL, message.writes)
        elif isinstance(message, ReturnSettle):
            if own.state is not State.LANDING:  # Else it only follows the seal.
                self._let_prompts_go(own, "declined")
            self._fire(own, Event.SETTLE, message.writes)
        elif own.state is State.EXPECTING:
            if not own.stretch.start < message.end <= own.stretch.end:
                return False
            own.stretch = own.stretch.up_to(message.end)
            self._fire(own, Event.OFFER)
        self._grant_waiting()
        return True

    def on_landed(self, event: Landed) -> None:
        own = self._returns.get(event.room)
        if own and own.decode.id == event.peer_id:
            own.landed.add(event.index)
            self._check_landed(own)
            self._grant_waiting()

    def on_linked(self) -> None:
        self._grant_waiting()

    def on_peer_lost(self, peer_id: str, *, gone: bool) -> None:
        for own in self._from(peer_id):
            self._give_up(own, "lost")
            if gone:
                self._fire(own, Event.GONE)

    def advance(self) -> None:
        """Send the grants that waited for the host tier."""
        for own in self._returns.values():
            if own.copy is not None and self._engine.scheduler.tier.has_ended(own.copy):
                own.copy = None
                self._announce(own)

    def repeat(self, now_s: float) -> None:
        for own in list(self._returns.values()):
            late_s = now_s - own.asked_s - PATIENCE_S
            for room, prompt in list(own.prompts.items()) if late_s > 0 else ():
                # One that shares only the first rows gains too little from a long return.
                if own.stretch.keys[-1] not in prompt.keys:
                    self._engine.scheduler.add(own.prompts.pop(room))
            wanted = own.prompts and late_s <= 2 * own.moving_s
            if not wanted and own.state not in IN_QUARANTINE:
                self._give_up(own, "lost")
            else:
                self._announce(own)

    def waiting(self) -> int:
        return sum(len(own.prompts) for own in self._returns.values())

    def quarantined(self) -> Iterator[int]:
        for own in self._returns.values():
            if own.state in IN_QUARANTINE:
                yield from own.targets.values()

    # Whether to ask, and whether to grant.

    def _await_return(self, prompt: Sequence, since_s: float) -> bool:
        """Have a prompt wait for a return, new or begun. False if it had better be computed."""
        engine, room, decode = self._engine, prompt.submit.room, prompt.submit.return_from
        if decode is None or RETURNS not in (engine.info.capabilities or ()):
            return False
        footprint, size = engine.scheduler.footprint, engine.scheduler.block_size
        start, end = engine.scheduler.cached_tokens(prompt) // size, prompt.reusable_tokens // size
        if start >= end:
            return False
        keys = tuple(prompt.block_keys(end, size)[:end])
        cached, stretch = (
            Stretch(footprint, 0, keys[:start]),
            Stretch(footprint, start, keys[start:]),
        )
        for begun in self._returns.values():
            if begun.prompts and begun.stretch.keys[0] == stretch.keys[0]:
                begun.prompts[room] = prompt
                return True
        if obstacle := self._obstacle_to_asking(decode, stretch, since_s):
            engine.traffic.returns[obstacle] += 1
            return False
        own = _Return(room, decode, stretch, cached, since_s, {room: prompt})
        self._returns[room] = own
        self._announce(own)
        return True

    def _obstacle_to_asking(
        self, decode: Peer, stretch: Stretch, now_s: float
    ) -> ReturnOutcome | None:
        troubled = any(own.state in IN_QUARANTINE for own in self._from(decode.id))
        if troubled or not self._engine.peers.track(decode, now_s):
            return "lost"
        if len(self._returns) >= MOST_RETURNS:
            return "no_room"
        moving_s = self._moving_s(decode, len(stretch.block_keys()))
        return None if self._pays(stretch.tokens, moving_s) else "slower"

    def _grant_waiting(self) -> None:
        for own in [own for own in self._returns.values() if own.state is State.WAITING]:
            # No grant before the link is up: only the end of a link can prove that a peer is gone.
            if own.state is State.WAITING and self._engine.peers.is_linked(own.decode.id):
                self._grant(own)

    def _grant(self, own: _Return) -> None:
        """Reserve the blocks that this pool lacks, or give up, or leave the return to wait."""
        pool, keys = self._pool, own.stretch.block_keys()
        kept = pool.match(key for key in own.cached.block_keys() + keys if key in pool.keys)
        lacking = [key for key in keys if key not in pool.keys]
        taken = len(lacking) + sum(pool.references[block] == 0 for block in kept)
        ahead = sum(len(each.targets) for each in self._from(own.decode.id))
        moving_s, ahead_s = (self._moving_s(own.decode, count) for count in (len(lacking), ahead))
        if not lacking:
            self._give_up(own, "declined")
        elif ahead_s > PATIENCE_S or not self._pays(own.stretch.tokens, moving_s, PATIENCE_S):
            self._give_up(own, "slower")
        elif len(lacking) > self._share or taken + self._queued_blocks() > pool.free:
            self._give_up(own, "no_room")
        elif ahead + len(lacking) <= self._share and ahead_s <= FLIGHT_S:
            pool.retain(kept)
            own.kept, own.moving_s = kept, ahead_s + moving_s
            _, targets, own.copy = self._engine.scheduler.tier.acquire([], len(lacking))
            own.targets = dict(zip(lacking, targets, strict=True))
            own.grant = ReturnGrant(own.room, tuple(map(own.targets.get, keys)))
            self._fire(own, Event.RESERVED)

    def _moving_s(self, decode: Peer, blocks: int) -> float:
        """By the link's measured rate. 0 until there is one."""
        bytes_per_s = self._engine.peers.bytes_per_s(decode.id) or math.inf
        return blocks * self._engine.info.block_bytes / bytes_per_s

    def _pays(self, tokens: int, moving_s: float, guess_s: float = math.inf) -> bool:
        """Whether computing the tokens takes longer. It takes `guess_s` until a step has run."""
        work = self._engine.scheduler.work
        measured = work.busy_s and work.computed_tokens
        computing_s = tokens * work.busy_s / work.computed_tokens if measured else guess_s
        return self._engine.always_returns or moving_s < computing_s

    def _queued_blocks(self) -> int:
        """What the prompts that are already in line will take. A return leaves that much free."""
        scheduler = self._engine.scheduler
        rows = sum(blocks_for(each.backlog, scheduler.block_size) for each in scheduler.waiting)
        return rows * scheduler.footprint.groups

    def _from(self, peer_id: str) -> list[_Return]:
        return [own for own in self._returns.values() if own.decode.id == peer_id]

    # The table.

    def _give_up(self, own: _Return, outcome: ReturnOutcome) -> None:
        self._let_prompts_go(own, outcome)
        self._fire(own, Event.END)

    def _fire(self, own: _Return, event: Event, writes: int | None = None) -> None:
        """Take a return through the handoff's table, and do what its new state calls for."""
        following = TRANSITIONS.get((own.state, event))
        if following is None:
            return
        own.state = following
        if writes is not None:
            own.writes = writes
        self._announce(own)
        if following is State.LANDING:
            self._engine.outbox.do(ExpectWrite())
            self._check_landed(own)
        elif following in IN_QUARANTINE:
            self._pool.release(own.kept)
            own.kept = []
            self._check_landed(own)
        elif following in (State.DELIVERED, State.RELEASED):
            self._finish(own)

    def _announce(self, own: _Return) -> None:
        """Tell decode the return's state. It is safe to repeat."""
        send, stretch = self._engine.outbox.send, own.stretch
        if own.state is State.EXPECTING:
            send(own.decode, ReturnAsk(own.room, stretch.start, stretch.keys, self._share))
        elif own.state is State.GRANTED and own.grant and own.copy is None:
            send(own.decode, own.grant)
        elif own.state in (State.QUARANTINED, State.DELIVERED, State.RELEASED):
            send(own.decode, ReturnClose(own.room))

    def _check_landed(self, own: _Return) -> None:
        if own.writes is not None and len(own.landed) >= own.writes:
            self._fire(own, Event.LANDED)

    def _finish(self, own: _Return) -> None:
        del self._returns[own.room]
        delivered = own.state is State.DELIVERED
        for key, block in own.targets.items() if delivered else ():
            self._pool.publish(block, key)
        self._pool.release([*own.kept, *own.targets.values()])
        if delivered:
            self._engine.traffic.blocks_returned += len(own.targets)
            self._engine.traffic.tokens_returned += own.stretch.tokens
            self._let_prompts_go(own, "returned")

    def _let_prompts_go(self, own: _Return, outcome: ReturnOutcome) -> None:
        """Count how a return has ended for its prompts, unless it has already, and queue them."""
        if own.state in IN_QUARANTINE:
            return
        self._engine.traffic.returns[outcome] += 1
        prompts, own.prompts = own.prompts, {}
        for room, prompt in prompts.items():
            # One that only shared the first rows may find more of its own on decode.
            if outcome == "returned" and room != own.room:
                self.add(prompt, own.asked_s + own.moving_s)
            else:
                self._engine.scheduler.add(prompt)
