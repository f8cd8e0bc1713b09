"""A frontend's stats, logs, spans and timeline, made from tokens and from room events.

It reads the real time, not the dispatcher's clock: that one stands still while this process is
starved of CPU, but clients go on waiting.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import monotonic

from kvrelay.frontend.dispatch.prompt import Listener, Prompt
from kvrelay.frontend.dispatch.request import Request, Room, RoomEvent
from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.telemetry.metrics import OPEN_STATES, FrontendStats
from kvrelay.frontend.telemetry.timeline import Timeline
from kvrelay.protocol.sampling import Finish, Token
from kvrelay.runtime import tracing
from kvrelay.runtime.logs import Field, fields
from kvrelay.runtime.span import Span

log = logging.getLogger(__name__)


class RequestTimer:
    """Times one request, as a Listener in front of the real one."""

    def __init__(
        self, prompts: Sequence[Prompt], listener: Listener, stats: FrontendStats, span: Span
    ) -> None:
        self.span = span
        self.started_s = monotonic()
        self._listener = listener
        self._stats = stats
        self._prompts = prompts
        self._answered = False
        self._add_gap = stats.token_gap.add
        self._last_token_s = [[0.0] * prompt.n for prompt in prompts]

    def on_prompt(self, prompt_index: int, cached_tokens: int, scores: tuple[Token, ...]) -> None:
        # The first tokens come in the same message.
        stats, waited_s = self._stats, monotonic() - self.started_s
        stats.prompt_tokens += len(self._prompts[prompt_index].tokens)
        stats.cached_tokens += cached_tokens
        stats.subrequest_first_token.add(waited_s)
        if not self._answered:
            self._answered = True
            stats.first_token.add(waited_s)
            self.span.event("first_token")
        self._listener.on_prompt(prompt_index, cached_tokens, scores)

    def on_token(self, prompt_index: int, choice: int, token: Token, finish: Finish | None) -> bool:
        now_s, last_s = monotonic(), self._last_token_s[prompt_index]
        if last_s[choice]:
            self._add_gap(now_s - last_s[choice])
        else:
            self._stats.first_tokens += 1
        last_s[choice] = now_s
        return self._listener.on_token(prompt_index, choice, token, finish)

    def on_drafts(self, accepted: int, rejected: int) -> None:
        self._listener.on_drafts(accepted, rejected)

    def on_end(self, error: ApiError | None) -> None:
        self._listener.on_end(error)


@dataclass(slots=True)
class _OpenRoom:
    span: Span
    state: str
    since_s: float
    spent_ms: dict[str, Field] = field(default_factory=dict)


class Observer:
    def __init__(self) -> None:
        self.stats = FrontendStats()
        self.timeline = Timeline()
        self._timers: dict[Request, RequestTimer] = {}
        self._rooms: dict[Room, _OpenRoom] = {}

    def begin(
        self, request_id: str, prompts: Sequence[Prompt], listener: Listener, traceparent: str
    ) -> RequestTimer:
        """Either `refused` or `accepted` must follow."""
        attributes: dict[str, Field] = {"request": request_id, "prompts": len(prompts)}
        span = tracing.start("request", traceparent, attributes)
        return RequestTimer(prompts, listener, self.stats, span)

    def refused(self, request_id: str, timer: RequestTimer, error: ApiError) -> None:
        self.stats.errors[error.code or "other"] += 1
        timer.span.end({"state": "refused", "code": error.code}, error.message)
        # Not at info: an overloaded frontend refuses thousands a second.
        extra = fields(request=request_id, trace_id=timer.span.trace_id)
        log.debug("refused: %s", error.message, extra=extra)

    def accepted(self, request: Request, timer: RequestTimer) -> None:
        self._timers[request] = timer
        for subrequest in request.subrequests:
            self.timeline.begin(subrequest, timer.started_s)

    def on_room_event(self, event: RoomEvent) -> None:
        room, now_s = event.room, monotonic()
        if open_room := self._rooms.get(room):
            self.stats.rooms[open_room.state] -= 1
            self.stats.in_state[open_room.state].add(now_s - open_room.since_s)
            open_room.spent_ms[f"{open_room.state}_ms"] = round(
                1000 * (now_s - open_room.since_s), 1
            )
        else:
            span = self._timers[room.request].span.child("room")
            open_room = self._rooms[room] = _OpenRoom(span, event.state, now_s)
        if event.state in OPEN_STATES:
            open_room.state, open_room.since_s = event.state, now_s
            self.stats.rooms[event.state] += 1
            open_room.span.event(event.state)
        else:
            self._close(event, self._rooms.pop(room))
        if self.timeline.note(event, now_s):
            self.stats.subrequests[str(room.subrequest.outcome)] += 1

    def ended(self, request: Request) -> None:
        """Call after the last events of its rooms."""
        if (timer := self._timers.pop(request, None)) is None:
            return
        self.stats.requests[str(request.outcome)] += 1
        error = request.error if request.outcome == "failed" else None
        if error:
            self.stats.errors[error.code or "other"] += 1
        elif request.outcome == "done":
            self.stats.whole_request.add(monotonic() - timer.started_s)
        attributes = {"state": request.outcome, "code": error.code if error else None}
        timer.span.end(attributes, error.message if error else None)

    def _close(self, event: RoomEvent, open_room: _OpenRoom) -> None:
        room = event.room
        names: dict[str, Field] = {
            "request": room.request.id,
            "prompt_index": room.subrequest.index,
            "room": str(room.id),
            "attempt": room.attempt,
            "state": event.state,
            "prefill": room.prefill.id if room.prefill else None,
            "decode": room.decode.id if room.decode else None,
        }
        open_room.span.end(names, event.reason if event.state in ("retried", "failed") else None)
        level = logging.WARNING if event.state == "failed" else logging.INFO
        if log.isEnabledFor(level):
            extra = fields(**names, **open_room.spent_ms, trace_id=open_room.span.trace_id)
            cause = f": {event.reason}" if event.reason else ""
            log.log(level, "room %s%s", event.state, cause, extra=extra)
