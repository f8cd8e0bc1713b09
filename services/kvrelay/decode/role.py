"""Generation: receive or compute each prompt, fork its choices and run them to their ends."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from kvrelay.decode.intake import Intake
from kvrelay.decode.returns import ReturnSender
from kvrelay.protocol.actions import Landed, Written
from kvrelay.protocol.messages import (
    Close,
    Failure,
    Grant,
    Handoff,
    Peer,
    PromptResult,
    Return,
    ReturnOffer,
    ReturnSeal,
    ReturnSettle,
    Shortcut,
    Submit,
)
from kvrelay.scheduling.sequence import Sequence
from kvrelay.scheduling.step import ChunkResult
from kvrelay.worker.role import Engine


@dataclass(slots=True)
class _Choices:
    """Those of one room."""

    wanted: set[int]
    """Those that have neither ended nor been cancelled."""
    sequences: dict[int, Sequence] = field(default_factory=dict)
    """By choice. Empty until the prompt is complete."""
    prompt: Sequence | None = None
    """The prompt, while this worker is computing it itself."""


class DecodeRole:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._intake = Intake(engine, self._start)
        self._returns = ReturnSender(engine)
        self._rooms: dict[int, _Choices] = {}

    def on_submit(self, submit: Submit, now_s: float) -> None:
        room = submit.room
        if submit.prefill:
            self._rooms[room] = _Choices(set(submit.choices))
            self._intake.expect(submit, submit.prefill)
            return
        goes_on = submit.sampling.max_tokens - len(submit.generated) > 1
        prompt = Sequence(submit, submit.choices, forks=goes_on and len(submit.choices) > 1)
        if submit.shortcut and (objection := self._reason_to_decline(prompt, submit.shortcut)):
            self._engine.close_room(room, Failure(room, "declined", objection))
        else:
            self._rooms[room] = _Choices(set(submit.choices), prompt=prompt)
            self._engine.scheduler.add(prompt)

    def end(self, room: int, failure: Failure | None = None) -> None:
        self._engine.close_room(room, failure)
        self._intake.end(room)
        choices = self._rooms.pop(room)
        for sequence in [choices.prompt] if choices.prompt else choices.sequences.values():
            self._engine.scheduler.remove(sequence)

    def cancel_choice(self, room: int, choice: int) -> None:
        choices = self._rooms[room]
        choices.wanted.discard(choice)
        if sequence := choices.sequences.pop(choice, None):
            self._engine.scheduler.remove(sequence)
        if not choices.wanted:
            self.end(room)

    def on_handoff(self, sender: Peer, message: Handoff, now_s: float) -> bool:
        if isinstance(message, Grant | Close):
            return False
        understood = self._intake.on_message(sender, message, now_s)
        self._forget_if_closed(message.room)
        return understood

    def on_return(self, sender: Peer, message: Return, now_s: float) -> bool:
        if isinstance(message, ReturnOffer | ReturnSeal | ReturnSettle):
            return False
        return self._returns.on_message(sender, message, now_s)

    def on_linked(self, peer_id: str) -> None:
        """What waited for it goes on in `advance`."""

    def on_transfer(self, event: Written | Landed, now_s: float) -> None:
        if isinstance(event, Landed):
            self._engine.peers.on_write_done(event.peer_id, now_s)
            self._intake.on_landed(event)
        else:
            self._returns.on_written(event, now_s)

    def on_peer_lost(self, peer_id: str, reason: str, *, gone: bool) -> None:
        self._intake.on_peer_lost(peer_id, reason, gone=gone)
        self._returns.on_peer_lost(peer_id, gone=gone)
        for room in list(self._rooms):
            self._forget_if_closed(room)

    def on_admitted(self, sequence: Sequence) -> None:
        """A prompt that is computed here needs no handoff."""

    def on_result(self, sequence: Sequence, result: ChunkResult) -> None:
        if sequence.remaining:
            return
        if len(sequence.choices) > 1:  # Only a prompt that was computed here has several.
            self._start(sequence, sequence.finish_prompt(result.drawn))
            return
        room, (choice,) = sequence.submit.room, sequence.choices
        frontend = self._engine.owners[room]
        if sequence.prompt_done:
            accepted = result.drawn[:-1]
            for draft in sequence.accepted_drafts(accepted) if accepted else ():
                self._engine.outbox.report(frontend, draft)
            delta = sequence.delta(choice, result.drawn[-1], result.drafted - len(accepted))
            self._engine.outbox.report(frontend, delta)
            goes_on = delta.finish is None
        else:
            self._rooms[room] = _Choices({choice}, {choice: sequence})
            prompt_result = sequence.finish_prompt(result.drawn)
            self._engine.outbox.report(frontend, prompt_result)
            goes_on = any(first.finish is None for first in prompt_result.firsts)
        if goes_on:
            sequence.append(result.drawn[-1].id)
        else:
            self.cancel_choice(room, choice)

    def advance(self, now_s: float) -> None:
        self._intake.grant()
        self._returns.advance(now_s)
        joining = self._intake.has_offers() or self._intake.transferring() > 0
        self._engine.scheduler.streams_joining = joining

    def repeat(self, now_s: float) -> None:
        self._intake.repeat(now_s)
        self._returns.repeat()

    def waiting(self) -> int:
        return self._intake.waiting()

    def wants_blocks(self) -> bool:
        return self._intake.has_offers()

    def transferring(self) -> int:
        return self._intake.transferring()

    def quarantined(self) -> Iterator[int]:
        yield from self._intake.quarantined()
        yield from self._returns.quarantined()

    def _reason_to_decline(self, prompt: Sequence, terms: Shortcut) -> str | None:
        """Why a shortcut's terms are not met, if so. The frontend could only guess at them."""
        scheduler = self._engine.scheduler
        uncached = len(prompt.tokens) - scheduler.cached_tokens(prompt)
        if uncached > terms.most_uncached:
            return f"{uncached} tokens of the prompt are not cached"
        if not terms.at_once:
            return None
        if uncached + sum(each.backlog for each in scheduler.prompts()) > terms.most_uncached:
            return "other prompts fill the next step"
        seats = len(scheduler.running) + len(scheduler.copying) + len(scheduler.waiting)
        seats += self._intake.transferring()
        crowded = seats + len(prompt.choices) > scheduler.max_seqs
        # Else a run of short prompts could take every block and seat that an offer waits for.
        if crowded or scheduler.blocker or self._intake.has_offers():
            return "other rooms wait for a place"
        return None

    def _start(self, prompt: Sequence, prompt_result: PromptResult) -> None:
        """Fork a complete prompt into a stream for each choice that goes past its first token."""
        room = prompt.submit.room
        choices = self._rooms[room]
        self._engine.outbox.report(self._engine.owners[room], prompt_result)
        first_tokens = {
            first.choice: first.token.id
            for first in prompt_result.firsts
            if first.finish is None and first.choice in choices.wanted
        }
        children = self._engine.scheduler.fork(prompt, first_tokens)
        choices.sequences = dict(zip(first_tokens, children, strict=True))
        choices.wanted, choices.prompt = set(first_tokens), None
        if not children:
            self.end(room)

    def _forget_if_closed(self, room: int) -> None:
        """The intake closes a room whose prompt will not come."""
        if room not in self._engine.owners:
            self._rooms.pop(room, None)
