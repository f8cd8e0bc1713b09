"""A frontend's tallies, logs, spans and timeline, made from tokens and from the moves of rooms.

It reads the real time, not the dispatcher's clock: a client also waits while we are starved.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import monotonic

from kvrelay.frontend.dispatch.prompt import Listener, Prompt
from kvrelay.frontend.dispatch.request import Job, Move, Room
from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.telemetry.metrics import OPEN_STATES, Tallies
from kvrelay.frontend.telemetry.timeline import Timeline
from kvrelay.protocol.sampling import Finish, Token
from kvrelay.runtime import tracing
from kvrelay.runtime.logs import Field, fields
from kvrelay.runtime.span import Span

log = logging.getLogger(__name__)


class Watch:
    """Times one request, as a Listener in front of the real one."""

    def __init__(
        self, prompts: Sequence[Prompt], listener: Listener, tallies: Tallies, span: Span
    ) -> None:
        self.span = span
        self.started_s = monotonic()
        self._listener = listener
        self._tallies = tallies
        self._prompts = prompts
        self._answered = False
        self._add_gap = tallies.token_gap.add
        self._last_token_s = [[0.0] * prompt.n for prompt in prompts]

    def on_prompt(self, prompt_index: int, cached_tokens: int, scores: tuple[Token, ...]) -> None:
        # The first tokens come in the same message.
        tallies, waited_s = self._tallies, monotonic() - self.started_s
        tallies.prompt_tokens += len(self._prompts[prompt_index].tokens)
        tallies.cached_tokens += cached_tokens
        tallies.subrequest_first_token.add(waited_s)
        if not self._answered:
            self._answered = True
            tallies.first_token.add(waited_s)
            self.span.event("first_token")
        self._listener.on_prompt(prompt_index, cached_tokens, scores)

    def on_token(self, prompt_index: int, choice: int, token: Token, finish: Finish | None) -> bool:
        now_s, last_s = monotonic(), self._last_token_s[prompt_index]
        if last_s[choice]:
            self._add_gap(now_s - last_s[choice])
        else:
            self._tallies.first_tokens += 1
        last_s[choice] = now_s
        return self._listener.on_token(prompt_index, choice, token, finish)

    def on_end(self, error: ApiError | None) -> None:
        self._listener.on_end(error)


@dataclass(slots=True)
class _Stay:
    """An open room."""

    span: Span
    state: str
    since_s: float
    spent_ms: dict[str, Field] = field(default_factory=dict)


class Observer:
    def __init__(self) -> None:
        self.tallies = Tallies()
        self.timeline = Timeline()
        self._watches: dict[Job, Watch] = {}
        self._stays: dict[Room, _Stay] = {}

    def watch(
        self, request_id: str, prompts: Sequence[Prompt], listener: Listener, traceparent: str
    ) -> Watch:
        """Either `refused` or `accepted` must follow."""
        attributes: dict[str, Field] = {"request": request_id, "prompts": len(prompts)}
        span = tracing.start("request", traceparent, attributes)
        return Watch(prompts, listener, self.tallies, span)

    def refused(self, request_id: str, watch: Watch, error: ApiError) -> None:
        self.tallies.errors[error.code or "other"] += 1
        watch.span.end({"state": "refused", "code": error.code}, error.message)
        # Not at info: an overloaded frontend refuses thousands a second.
        extra = fields(request=request_id, trace_id=watch.span.trace_id)
        log.debug("refused: %s", error.message, extra=extra)

    def accepted(self, job: Job, watch: Watch) -> None:
        self._watches[job] = watch
        for subrequest in job.subrequests:
            self.timeline.begin(subrequest, watch.started_s)

    def moved(self, move: Move) -> None:
        room, now_s = move.room, monotonic()
        if stay := self._stays.get(room):
            self.tallies.rooms[stay.state] -= 1
            self.tallies.in_state[stay.state].add(now_s - stay.since_s)
            stay.spent_ms[f"{stay.state}_ms"] = round(1000 * (now_s - stay.since_s), 1)
        else:
            span = self._watches[room.job].span.child("room")
            stay = self._stays[room] = _Stay(span, move.state, now_s)
        if move.state in OPEN_STATES:
            stay.state, stay.since_s = move.state, now_s
            self.tallies.rooms[move.state] += 1
            stay.span.event(move.state)
        else:
            self._close(move, self._stays.pop(room))
        if self.timeline.note(move, now_s):
            self.tallies.subrequests[str(room.subrequest.outcome)] += 1

    def ended(self, job: Job) -> None:
        """Call after the last moves of its rooms."""
        if (watch := self._watches.pop(job, None)) is None:
            return
        self.tallies.requests[str(job.outcome)] += 1
        error = job.error if job.outcome == "failed" else None
        if error:
            self.tallies.errors[error.code or "other"] += 1
        elif job.outcome == "done":
            self.tallies.whole_request.add(monotonic() - watch.started_s)
        attributes = {"state": job.outcome, "code": error.code if error else None}
        watch.span.end(attributes, error.message if error else None)

    def _close(self, move: Move, stay: _Stay) -> None:
        room = move.room
        names: dict[str, Field] = {
            "request": room.job.id,
            "prompt_index": room.subrequest.index,
            "room": str(room.id),
            "attempt": room.attempt,
            "state": move.state,
            "prefill": room.prefill.id if room.prefill else None,
            "decode": room.decode.id if room.decode else None,
        }
        stay.span.end(names, move.reason if move.state in ("retried", "failed") else None)
        level = logging.WARNING if move.state == "failed" else logging.INFO
        if log.isEnabledFor(level):
            extra = fields(**names, **stay.spent_ms, trace_id=stay.span.trace_id)
            cause = f": {move.reason}" if move.reason else ""
            log.log(level, "room %s%s", move.state, cause, extra=extra)
