"""Passes each event to admission, placement or retries, and collects what they decide. Pure.

Events come from the HTTP side, from workers and from the clock. After each one, the caller takes
the messages to send and what has changed.

No message is acknowledged. Instead each heartbeat lists a worker's rooms: one that should be there
and is not gets retried, and one that should not be there gets aborted.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from kvrelay.frontend.dispatch.admission import Admission
from kvrelay.frontend.dispatch.pacing import WINDOW_TOKENS
from kvrelay.frontend.dispatch.placement import Placement
from kvrelay.frontend.dispatch.prompt import Listener, Prompt
from kvrelay.frontend.dispatch.request import Request, Room, RoomEvent, Subrequest
from kvrelay.frontend.dispatch.retries import Retries, Retry
from kvrelay.frontend.dispatch.roster import Disaggregate, Roster, Worker
from kvrelay.frontend.errors import ApiError
from kvrelay.protocol.actions import Send
from kvrelay.protocol.messages import (
    NO_TOKEN_LEFT,
    Abort,
    Failure,
    Message,
    Output,
    Peer,
    Ping,
    Report,
    Started,
    Status,
)
from kvrelay.runtime.tenants import Tenant
from kvrelay.state.records import State


@dataclass(frozen=True, slots=True)
class DispatchConfig:
    """The frontend's settings of the same names."""

    max_attempts: int
    max_pending: int
    heartbeat_timeout_s: float
    pool_wait_s: float
    request_timeout_s: float
    disaggregate: Disaggregate = "auto"
    tenants: tuple[Tenant, ...] = ()
    window_tokens: int = WINDOW_TOKENS
    """This one is not a setting: see pacing.py."""


class Dispatcher:
    def __init__(
        self, tokenizer: str, config: DispatchConfig, mint_room: Callable[[], int]
    ) -> None:
        """`tokenizer` is a digest that workers must share. `mint_room` makes an unused room id."""
        self._request_timeout_s = config.request_timeout_s
        self._mint_room = mint_room
        self.roster = roster = Roster(tokenizer, config.heartbeat_timeout_s, config.disaggregate)
        self.admission = Admission(roster, config.max_pending, config.tenants)
        self._placement = Placement(roster, config.pool_wait_s, config.window_tokens)
        self._retries = Retries(roster, config.max_attempts, config.heartbeat_timeout_s, mint_room)
        self.requests: dict[str, Request] = {}
        """By id, from `submit` until `release`."""
        self.retry_counts: Counter[str] = Counter()
        """Rooms that were `lost` or `moved`."""
        self.path_counts: Counter[str] = Counter()
        """Rooms placed, by their path, and those that were `rerouted` from decode to prefill."""
        self._sends: list[Send] = []
        self._changed: dict[Request, None] = {}
        self._room_events: list[RoomEvent] = []

    # From the HTTP side.

    def submit(
        self,
        request_id: str,
        prompts: Sequence[Prompt],
        listener: Listener,
        now_s: float,
        trace: str = "",
    ) -> Request:
        """Start a request, or raise ApiError with nothing sent."""
        request = Request.new(request_id, prompts, listener, now_s + self._request_timeout_s, trace)
        self.admission.admit(request, now_s)
        self.requests[request_id] = request
        for subrequest in request.subrequests:
            self._add(subrequest.first_room(self._mint_room(), now_s))
        while self._place_next(request, now_s):
            pass
        return request

    def abort(self, request_id: str, reason: str) -> None:
        if request := self.requests.get(request_id):
            error = ApiError(409, f"The request was aborted: {reason}.", code="aborted")
            self._stop(request, "aborted", error, reason)

    def release(self, request_id: str) -> None:
        """The response is over. If the request is not, its client has left."""
        self.abort(request_id, "the client disconnected")
        if request := self.requests.pop(request_id, None):
            self.admission.on_release(request)

    # From workers and the clock.

    def on_message(self, sender: Peer, message: Message, now_s: float) -> bool:
        """False if the message makes no sense here."""
        worker = self.roster.workers.get(sender.id)
        if isinstance(message, Status) and message.info.peer == sender:
            was_available = worker is not None and worker.available
            if worker := self.roster.update(message, now_s):
                self._reconcile(worker, now_s)
                opened = self._placement.pacing.window_has_opened
                if opened or (worker.available and not was_available):
                    self._place_waiting(now_s)
        elif not isinstance(message, Output):
            return False
        elif worker:
            worker.heard_s = now_s
            for report in message.reports:
                if report.room in worker.confirmed_s:
                    self._on_report(worker, self._placement.placed[report.room], report, now_s)
            if self._retries.end_probation() or self._placement.pacing.window_has_opened:
                self._place_waiting(now_s)
        return True

    def tick(self, addresses: Iterable[str], now_s: float) -> None:
        """Call every heartbeat, with the addresses at which workers are said to be."""
        self.admission.tick(now_s)
        for worker in self.roster.expire(now_s):
            for retry in self._retries.after_silence(worker, self._placement.rooms_on(worker)):
                self._retry(retry, now_s)
        known = (worker.info.peer.address for worker in self.roster.workers.values())
        for address in dict.fromkeys([*known, *addresses]):
            self._sends.append(Send(Peer("", address), Ping(now_s, routes=True)))
        for retry in self._retries.after_tick(list(self._placement.placed.values()), now_s):
            self._retry(retry, now_s)
        for request in list(self.requests.values()):
            if now_s > request.deadline_s:
                message = f"The request passed its deadline of {self._request_timeout_s:g} s."
                error = ApiError(504, message, code="deadline_exceeded")
                self._stop(request, "failed", error, message)
        self._place_waiting(now_s)
        for room, error in self._placement.overdue(now_s):
            self._fail(room.subrequest, error)

    # What the events have led to. Each call returns what is new since the last.

    def take_sends(self) -> list[Send]:
        sends, self._sends = self._sends, []
        return sends

    def take_changed(self) -> list[Request]:
        """The requests whose records have changed."""
        changed, self._changed = self._changed, {}
        return list(changed)

    def take_room_events(self) -> list[RoomEvent]:
        events, self._room_events = self._room_events, []
        return events

    # A room's life: it is added, placed, reported on, and closed.

    def _add(self, room: Room) -> None:
        self._placement.add(room)
        self._note(RoomEvent(room, "queued"))

    def _place_next(self, request: Request, now_s: float) -> bool:
        room = self._placement.next_of(request)
        return room is not None and self._place(room, now_s)

    def _place(self, room: Room, now_s: float) -> bool:
        if self._retries.holds_back(room) or self._placement.pacing.holds_back(room):
            room.waiting_since_s = now_s  # It is not waiting for a pool, so no timeout runs.
            return False
        if not self._placement.place(room, now_s):
            return False
        self._retries.on_placed(room)
        self.path_counts[room.route.path] += 1
        submit = room.to_submit()
        self._sends += [Send(worker.info.peer, submit) for worker in room.workers]
        self._changed[room.request] = None
        return True

    def _place_waiting(self, now_s: float) -> None:
        """This visits every waiting request, so call it only when a new place may have opened."""
        self._retries.end_probation()
        self._placement.pacing.begin_round()
        turns = deque(sorted(self._placement.waiting, key=lambda each: each.share.priority))
        while turns:
            if self._place_next(request := turns.popleft(), now_s):
                turns.append(request)

    def _on_report(self, worker: Worker, room: Room, report: Report, now_s: float) -> None:
        if isinstance(report, Started):
            self._reach(room, "transferring" if report.computed else "prefilling")
        elif not isinstance(report, Failure):
            if room.stage != "decoding":
                self._reach(room, "decoding" if worker is room.decode else "transferring")
            try:
                stopped = room.accept(report, now_s)
            except ApiError as error:
                self._fail(room.subrequest, error)
                return
            if not room.choices:
                self._complete(room)
            elif stopped and room.decode:
                self._sends += [Send(room.decode.info.peer, Abort(room.id, c)) for c in stopped]
        elif report.kind == "error":
            self._fail(room.subrequest, _error_for(room.subrequest.index, report.reason))
        else:
            self._retry(self._retries.after_failure(worker, room, report, now_s), now_s)

    def _reach(self, room: Room, stage: State) -> None:
        if room.reach(stage):
            self._placement.on_stage(room)
            self._note(RoomEvent(room, stage))

    def _complete(self, room: Room) -> None:
        room.note_answer_cached()
        self._close(RoomEvent(room, "done"))
        room.subrequest.on_room_done(room)
        if room.request.outcome:
            self._end(room.request)

    def _close(self, event: RoomEvent) -> None:
        for worker in self._placement.remove(event.room):
            self._sends.append(Send(worker.info.peer, Abort(event.room.id)))
        self._note(event)

    def _note(self, event: RoomEvent) -> None:
        self._room_events.append(event)
        self._changed[event.room.request] = None

    def _end(self, request: Request) -> None:
        self.admission.on_end(request)
        request.listener.on_end(request.error)

    # When something goes wrong.

    def _reconcile(self, worker: Worker, now_s: float) -> None:
        """Compare the rooms in a worker's heartbeat with those that it should have."""
        for stray in self._placement.confirm(worker, now_s):
            self._sends.append(Send(worker.info.peer, Abort(stray)))
        for retry in self._retries.after_heartbeat(worker, self._placement.rooms_on(worker), now_s):
            self._retry(retry, now_s)

    def _retry(self, retry: Retry, now_s: float) -> None:
        room, rerouted = retry.room, retry.cause == "rerouted"
        if room.id not in self._placement.placed:
            return  # Another room's failure has just ended its request.
        for worker in self._retries.suspect(retry, now_s):
            self._sends.append(Send(worker.info.peer, Ping(now_s, routes=True)))
        if error := self._retries.exhausted(retry):
            self._fail(room.subrequest, error)
            return
        (self.path_counts if rerouted else self.retry_counts)[retry.cause] += 1
        self._close(RoomEvent(room, "rerouted" if rerouted else "retried", retry.reason))
        for replacement in self._retries.replacements(retry, now_s):
            self._add(replacement)
            if rerouted:  # The others wait for the suspects' answers, or for the next tick.
                self._place(replacement, now_s)

    def _fail(self, subrequest: Subrequest, error: ApiError) -> None:
        """One failed prompt fails its request, and the other prompts are aborted."""
        if subrequest.request.outcome is None:
            subrequest.outcome, subrequest.reason = "failed", error.message
            reason = f"prompt {subrequest.index} failed"
            self._stop(subrequest.request, "failed", error, reason, rest="aborted")

    def _stop(
        self,
        request: Request,
        outcome: State,
        error: ApiError,
        reason: str,
        rest: State | None = None,
    ) -> None:
        """End a request early. Its open sub-requests end as `rest`, by default as it does."""
        if request.outcome is not None:
            return
        request.outcome, request.error = outcome, error
        for subrequest in request.subrequests:
            if subrequest.outcome is None:
                subrequest.outcome, subrequest.reason = rest or outcome, reason
        for room in list(request.rooms.values()):
            self._close(RoomEvent(room, room.subrequest.outcome or outcome, room.subrequest.reason))
        self._end(request)


def _error_for(prompt_index: int, reason: str) -> ApiError:
    """What a client is told when a worker has failed its prompt for good."""
    message = f"Prompt {prompt_index} failed: {reason}"
    if reason == NO_TOKEN_LEFT:
        message += " by allowed_token_ids, bad_words, min_tokens and the output format together."
        return ApiError(400, message, code="no_token_left")
    return ApiError(500, f"{message}.", code="generation_failed")
