"""Generation: receive or compute each prompt, fork its choices and run them to their ends."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from kvrelay.decode.intake import Intake
from kvrelay.protocol.actions import Landed, Written
from kvrelay.protocol.messages import (
    Close,
    Failure,
    Grant,
    Handoff,
    Opening,
    Peer,
    Shortcut,
    Submit,
)
from kvrelay.scheduling.sequence import Sequence
from kvrelay.scheduling.step import ChunkResult
from kvrelay.worker.role import Parts


@dataclass(slots=True)
class _Choices:
    wanted: set[int]
    sequences: dict[int, Sequence] = field(default_factory=dict)
    """Empty until the prompt is complete."""
    prompt: Sequence | None = None
    """While it is being computed here."""


class DecodeRole:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._intake = Intake(parts, self._start)
        self._rooms: dict[int, _Choices] = {}

    def submit(self, order: Submit, now_s: float) -> None:
        room = order.room
        if order.prefill:
            self._rooms[room] = _Choices(set(order.choices))
            self._intake.expect(order, order.prefill)
            return
        goes_on = order.sampling.max_tokens - len(order.generated) > 1
        prompt = Sequence(order, order.choices, forks=goes_on and len(order.choices) > 1)
        if order.shortcut and (objection := self._objection(prompt, order.shortcut)):
            self._parts.close(room, Failure(room, "declined", objection))
        else:
            self._rooms[room] = _Choices(set(order.choices), prompt=prompt)
            self._parts.scheduler.add(prompt)

    def end(self, room: int, failure: Failure | None = None) -> None:
        self._parts.close(room, failure)
        self._intake.end(room)
        choices = self._rooms.pop(room)
        for sequence in [choices.prompt] if choices.prompt else choices.sequences.values():
            self._parts.scheduler.remove(sequence)

    def cancel_choice(self, room: int, choice: int) -> None:
        choices = self._rooms[room]
        choices.wanted.discard(choice)
        if sequence := choices.sequences.pop(choice, None):
            self._parts.scheduler.remove(sequence)
        if not choices.wanted:
            self.end(room)

    def on_handoff(self, sender: Peer, message: Handoff, now_s: float) -> bool:
        if isinstance(message, Grant | Close):
            return False
        understood = self._intake.on_message(sender, message, now_s)
        self._forget_if_closed(message.room)
        return understood

    def on_transfer(self, event: Written | Landed) -> None:
        if isinstance(event, Landed):
            self._intake.on_landed(event)

    def on_peer_lost(self, peer_id: str, reason: str, *, gone: bool) -> None:
        self._intake.on_peer_lost(peer_id, reason, gone=gone)
        for room in list(self._rooms):
            self._forget_if_closed(room)

    def on_admitted(self, sequence: Sequence) -> None:
        """A prompt that is computed here needs no handoff."""

    def on_result(self, sequence: Sequence, result: ChunkResult) -> None:
        if sequence.remaining:
            return
        if len(sequence.choices) > 1:
            self._start(sequence, sequence.open(result.drawn))
            return
        room, (choice,) = sequence.order.room, sequence.choices
        frontend = self._parts.owners[room]
        if sequence.opened:
            delta = sequence.delta(choice, result.drawn[0])
            self._parts.outbox.report(frontend, delta)
            goes_on = delta.finish is None
        else:
            self._rooms[room] = _Choices({choice}, {choice: sequence})
            opening = sequence.open(result.drawn)
            self._parts.outbox.report(frontend, opening)
            goes_on = any(first.finish is None for first in opening.firsts)
        if goes_on:
            sequence.append(result.drawn[0].id)
        else:
            self.cancel_choice(room, choice)

    def advance(self) -> None:
        self._intake.grant()
        self._parts.scheduler.streams_due = self._intake.transferring() > 0

    def repeat(self, now_s: float) -> None:
        self._intake.repeat(now_s)

    def waiting(self) -> int:
        return self._intake.waiting()

    def wants_blocks(self) -> bool:
        return self._intake.has_offers()

    def transferring(self) -> int:
        return self._intake.transferring()

    def quarantined(self) -> Iterator[int]:
        return self._intake.quarantined()

    def _objection(self, prompt: Sequence, terms: Shortcut) -> str | None:
        """Why prefill should compute a prompt after all. A frontend can only guess at this."""
        scheduler = self._parts.scheduler
        uncached = len(prompt.tokens) - scheduler.cached_tokens(prompt)
        if uncached > terms.most_uncached:
            return f"{uncached} tokens of the prompt are not cached"
        if not terms.at_once:
            return None
        if uncached + sum(each.backlog for each in scheduler.prompts()) > terms.most_uncached:
            return "other prompts fill the next step"
        seats = len(scheduler.running) + len(scheduler.waiting) + self._intake.transferring()
        crowded = seats + len(prompt.choices) > scheduler.max_seqs
        # Else a run of short prompts could take every block and seat that an offer waits for.
        if crowded or scheduler.owes_blocks or self._intake.has_offers():
            return "other rooms wait for a place"
        return None

    def _start(self, prompt: Sequence, opening: Opening) -> None:
        room = prompt.order.room
        choices = self._rooms[room]
        self._parts.outbox.report(self._parts.owners[room], opening)
        first_tokens = {
            first.choice: first.token.id
            for first in opening.firsts
            if first.finish is None and first.choice in choices.wanted
        }
        children = self._parts.scheduler.fork(prompt, first_tokens)
        choices.sequences = dict(zip(first_tokens, children, strict=True))
        choices.wanted, choices.prompt = set(first_tokens), None
        if not children:
            self.end(room)

    def _forget_if_closed(self, room: int) -> None:
        """The intake closes a room whose prompt will not come."""
        if room not in self._parts.owners:
            self._rooms.pop(room, None)
