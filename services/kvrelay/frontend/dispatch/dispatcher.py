"""Places rooms on workers, retries the lost ones and ends requests. Pure.

Nothing is acknowledged. Instead each heartbeat lists a worker's rooms: one that should be there
and is not gets retried, and one that should not be there gets aborted.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from kvrelay.frontend.dispatch.prompt import Listener, Prompt
from kvrelay.frontend.dispatch.request import Request, Room, RoomEvent, Subrequest
from kvrelay.frontend.dispatch.roster import Disaggregate, Roster, Worker
from kvrelay.frontend.dispatch.routing import Requirements, assign, choose, roles_for
from kvrelay.frontend.errors import ApiError
from kvrelay.kv.pool import blocks_needed
from kvrelay.protocol.actions import Send
from kvrelay.protocol.messages import (
    ROLES,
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
from kvrelay.state.records import State

DRAIN_GRACE_S = 5.0
"""How long a draining worker keeps rooms that another could take. Moving one costs a recompute."""
UNREAD_FACTOR = 4
"""In units of --max-pending: the choices that may have ended and still wait for their clients."""


@dataclass(frozen=True, slots=True)
class DispatchConfig:
    max_attempts: int
    max_pending: int
    heartbeat_timeout_s: float
    pool_wait_s: float
    request_timeout_s: float
    disaggregate: Disaggregate = "auto"


class Dispatcher:
    def __init__(
        self, tokenizer: str, config: DispatchConfig, mint_room: Callable[[], int]
    ) -> None:
        self._config = config
        self._mint_room = mint_room
        self.roster = Roster(tokenizer, config.heartbeat_timeout_s, config.disaggregate)
        self.requests: dict[str, Request] = {}
        """From `submit` until `release`."""
        self.pending = 0
        self._unread = 0
        self.retries: Counter[str] = Counter()
        self.paths: Counter[str] = Counter()
        """Rooms placed, by their path, and those that were `rerouted` from decode to prefill."""
        self._parked: dict[int, Room] = {}
        self._placed: dict[int, Room] = {}
        self._on_probation: Request | None = None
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
        size = sum(prompt.n for prompt in prompts)
        for prompt in prompts:
            self._check_pools(
                Requirements(len(prompt.tokens), prompt.sampling.max_tokens, prompt.n)
            )
        if self.pending and self.pending + size > self._config.max_pending:
            raise _overloaded(f"{self.pending} choices are already pending")
        if self._unread >= UNREAD_FACTOR * self._config.max_pending:
            raise _overloaded(f"clients have yet to read {self._unread} choices")
        request = Request(
            request_id, listener, now_s + self._config.request_timeout_s, size, trace=trace
        )
        self.requests[request_id] = request
        self.pending += size
        for index, prompt in enumerate(prompts):
            choices = range(prompt.n)
            subrequest = Subrequest(request, index, prompt, [[] for _ in choices], set(choices))
            request.subrequests.append(subrequest)
            room = Room(self._mint_room(), subrequest, set(choices), (), now_s)
            # Prefill computes a batch in fewer steps, and a fatal batch then ends no stream.
            room.may_shortcut = len(prompts) == 1
            self._park(room)
            self._place(room, now_s)
        return request

    def abort(self, request_id: str, reason: str) -> None:
        if request := self.requests.get(request_id):
            error = ApiError(409, f"The request was aborted: {reason}.", code="aborted")
            self._end(request, "aborted", error, reason)

    def release(self, request_id: str) -> None:
        """The response is over. If the request is not, its client has left."""
        self.abort(request_id, "the client disconnected")
        if request := self.requests.pop(request_id, None):
            self._unread -= request.size

    # From the cluster.

    def on_message(self, sender: Peer, message: Message, now_s: float) -> bool:
        """False if the message makes no sense here."""
        worker = self.roster.workers.get(sender.id)
        if isinstance(message, Status) and message.info.peer == sender:
            was_available = worker is not None and worker.available
            if worker := self.roster.update(message, now_s):
                self._reconcile(worker, now_s)
                if worker.available and not was_available:
                    self._place_parked(now_s)
        elif not isinstance(message, Output):
            return False
        elif worker:
            worker.heard_s = now_s
            for report in message.reports:
                if report.room in worker.confirmed_s:
                    self._on_report(worker, self._placed[report.room], report, now_s)
            if self._end_probation():
                self._place_parked(now_s)
        return True

    def tick(self, addresses: Iterable[str], now_s: float) -> None:
        """Call every heartbeat, with the addresses at which workers are said to be."""
        for worker in self.roster.expire(now_s):
            free = worker.state == "draining"
            for room in self._rooms_on(worker):
                self._retry(room, f"worker {worker.id} stopped answering", now_s, free=free)
        known = (worker.info.peer.address for worker in self.roster.workers.values())
        for address in dict.fromkeys([*known, *addresses]):
            self._sends.append(Send(Peer("", address), Ping(now_s, routes=True)))
        timeout_s = self._config.heartbeat_timeout_s
        for room in list(self._placed.values()):
            if room.gap_since_s is not None and now_s - room.gap_since_s > timeout_s:
                self._retry(room, "a token was lost on its way", now_s)
        for request in list(self.requests.values()):
            if now_s > request.deadline_s:
                message = (
                    f"The request passed its deadline of {self._config.request_timeout_s:g} s."
                )
                self._end(
                    request, "failed", ApiError(504, message, code="deadline_exceeded"), message
                )
        self._place_parked(now_s)
        handing_over = {role for role in ROLES if self.roster.is_draining(role)}
        for room in list(self._parked.values()):
            needs = room.needs()
            if not handing_over.isdisjoint((*needs.roles, *roles_for(self.roster, needs))):
                room.waiting_since_s = now_s  # A successor may start only when the drain has ended.
            elif now_s - room.waiting_since_s > self._config.pool_wait_s:
                self._fail(room.subrequest, self._unplaceable(room))

    def take_sends(self) -> list[Send]:
        sends, self._sends = self._sends, []
        return sends

    def take_changed(self) -> list[Request]:
        """The requests whose records have changed since the last call."""
        changed, self._changed = self._changed, {}
        return list(changed)

    def take_room_events(self) -> list[RoomEvent]:
        events, self._room_events = self._room_events, []
        return events

    # Placing.

    def _check_pools(self, needs: Requirements) -> None:
        for role in roles_for(self.roster, needs):
            pool = self.roster.pool(role)
            # What only prefill would have needed may fit when that pool is back.
            final = role in needs.roles or not self.roster.expects_prefill()
            if final and pool and not any(map(needs.fits, pool)):
                info = max(pool, key=lambda worker: worker.info.num_blocks).info
                blocks = blocks_needed(
                    role, needs.known_tokens, needs.max_new_tokens, needs.choices, info.block_size
                )
                raise ApiError(
                    400,
                    f"The prompt ({needs.known_tokens} tokens), "
                    f"max_tokens ({needs.max_new_tokens}) and n "
                    f"({needs.choices}) need {blocks} KV blocks, and a {role} worker has "
                    f"{info.num_blocks}, with a context of {info.context_len} tokens.",
                    param="max_tokens" if needs.max_new_tokens > needs.known_tokens else "prompt",
                    code="context_length_exceeded",
                )
            if self.roster.is_full(role):
                raise _overloaded(f"the queue of every {role} worker is full")

    def _park(self, room: Room) -> None:
        self._parked[room.id] = room.request.rooms[room.id] = room.subrequest.latest = room
        self._room_events.append(RoomEvent(room, "queued"))
        self._changed[room.request] = None

    def _place_parked(self, now_s: float) -> None:
        """This visits every parked room, so call it only when a new place may have opened."""
        self._end_probation()
        for room in list(self._parked.values()):
            self._place(room, now_s)

    def _place(self, room: Room, now_s: float) -> None:
        # Last attempts run one request at a time. Else a request that kills workers would take
        # its neighbours' last attempts with it.
        last = self._is_last_attempt(room)
        if last and self._on_probation not in (None, room.request):
            room.waiting_since_s = now_s
            return
        needs = room.needs()
        route = choose(self.roster, needs)
        if route is None:
            return
        if last:
            self._on_probation = room.request
        room.route = route
        self.paths[route.path] += 1
        self._placed[room.id] = self._parked.pop(room.id)
        room.request.placed += 1
        if room.losses:
            room.request.retried_on = frozenset(worker.id for worker in room.workers)
        room.request.fingerprint = room.workers[0].info.fingerprint
        assign(self.roster, route, needs, room.id, now_s)
        submit = room.to_submit()
        for worker in room.workers:
            self._sends.append(Send(worker.info.peer, submit))
        self._changed[room.request] = None

    def _end_probation(self) -> bool:
        """True if the request on its last attempt has just made progress or ended."""
        suspect = self._on_probation
        if suspect is None or any(map(self._is_last_attempt, suspect.rooms.values())):
            return False
        self._on_probation = None
        return True

    def _is_last_attempt(self, room: Room) -> bool:
        return 0 < room.losses == self._config.max_attempts - 1

    def _unplaceable(self, room: Room) -> ApiError:
        for role in roles_for(self.roster, room.needs()):
            if self.roster.is_full(role):
                return _overloaded(f"the queue of every {role} worker is full")
        cause = self.roster.shortage() or "no worker has its weights and enough KV blocks"
        message = f"The request waited {self._config.pool_wait_s:g} s, and {cause}."
        return ApiError(503, message, code="no_workers")

    # Hearing from workers.

    def _rooms_on(self, worker: Worker) -> list[Room]:
        return [self._placed[room] for room in worker.confirmed_s]

    def _reconcile(self, worker: Worker, now_s: float) -> None:
        status = worker.status
        for room_id in status.rooms:
            if room_id in worker.confirmed_s:
                worker.confirmed_s[room_id] = now_s
            elif room_id not in self._placed:
                self._sends.append(Send(worker.info.peer, Abort(room_id)))
        since_s = worker.draining_since_s
        moving = since_s is not None and now_s - since_s > DRAIN_GRACE_S
        rooms = self._rooms_on(worker)
        # Asked first, as each retry makes the room's other worker unavailable for a moment.
        movable = {room.id for room in rooms if moving and self._can_leave(room, worker)}
        for room in rooms:
            confirmed_s = worker.confirmed_s.get(room.id, now_s)
            if status.state == "stuck":
                self._retry(room, f"worker {worker.id} is stuck", now_s)
            elif status.ping_s - confirmed_s > self._config.heartbeat_timeout_s:
                free = any(other.state == "draining" for other in room.workers)
                self._retry(room, f"worker {worker.id} lost the room", now_s, free=free)
            elif room.id in movable:
                self._retry(room, f"worker {worker.id} is draining", now_s, free=True)
            elif self._waits_in_vain(room) and room.id in status.rooms:
                self._reroute(room, "the prefill pool is back", now_s)

    def _can_leave(self, room: Room, worker: Worker) -> bool:
        """A draining prefill worker still computes a prompt sooner than decode would."""
        route = choose(self.roster, room.needs())
        return route is not None and (worker is room.decode or route.prefill is not None)

    def _waits_in_vain(self, room: Room) -> bool:
        """Whether it queues on decode for want of a prefill worker, and there is one now."""
        if room.stage != "queued" or room.route.path != "alone":
            return False
        if not any(worker.available for worker in self.roster.pool("prefill")):
            return False
        route = choose(self.roster, room.needs())
        return route is not None and route.prefill is not None

    def _on_report(self, worker: Worker, room: Room, report: Report, now_s: float) -> None:
        if isinstance(report, Started):
            self._reach(room, "prefilling")
        elif isinstance(report, Failure):
            if report.kind == "error":
                message = f"Prompt {room.subrequest.index} failed: {report.reason}."
                self._fail(room.subrequest, ApiError(500, message, code="generation_failed"))
            elif report.kind == "declined" and room.route.shortcut and room.stage == "queued":
                self._reroute(room, report.reason, now_s)
            else:
                if report.unreachable:
                    worker.severed_s[report.unreachable] = now_s
                self._retry(room, report.reason, now_s, free=report.kind == "declined")
        else:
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
                for choice in stopped:
                    self._sends.append(Send(room.decode.info.peer, Abort(room.id, choice)))

    def _reach(self, room: Room, stage: State) -> None:
        if not room.reach(stage):
            return
        self._room_events.append(RoomEvent(room, stage))
        self._changed[room.request] = None
        if stage != "prefilling":
            room.workers[0].prompt_tokens.charge(room.id, 0)
        if room.prefill and stage == "decoding":
            del room.prefill.confirmed_s[room.id]

    # Ending.

    def _close(self, event: RoomEvent) -> None:
        room = event.room
        self._room_events.append(event)
        del room.request.rooms[room.id]
        self._changed[room.request] = None
        if self._parked.pop(room.id, None):
            return
        del self._placed[room.id]
        room.request.placed -= 1
        for worker in room.workers:
            worker.prompt_tokens.charge(room.id, 0)
            worker.choices.charge(room.id, 0)
            if worker.confirmed_s.pop(room.id, None) is not None:
                self._sends.append(Send(worker.info.peer, Abort(room.id)))

    def _complete(self, room: Room) -> None:
        room.note_answer_cached()
        self._close(RoomEvent(room, "done"))
        subrequest, request = room.subrequest, room.request
        if not subrequest.unfinished:
            subrequest.outcome = "done"
        elif subrequest.latest is room:
            subrequest.latest = next(
                r for r in request.rooms.values() if r.subrequest is subrequest
            )
        if not request.rooms:
            request.outcome = "done"
            self._hand_over(request)

    def _retry(self, room: Room, reason: str, now_s: float, *, free: bool = False) -> None:
        """Resume a room's choices elsewhere. A `free` retry costs no attempt."""
        if room.id not in self._placed:
            return  # A sibling's failure has just ended it.
        subrequest, cost = room.subrequest, int(not free)
        # Either worker may be the cause, and may not have been silent for long enough to show it.
        for worker in room.workers:
            if not worker.suspected:
                self._sends.append(Send(worker.info.peer, Ping(now_s, routes=True)))
                worker.suspected_s = now_s
        if room.losses + cost >= self._config.max_attempts:
            message = f"Prompt {subrequest.index} failed on attempt {room.attempt}: {reason}."
            self._fail(subrequest, ApiError(503, message, code="attempts_exhausted"))
            return
        self.retries["moved" if free else "lost"] += 1
        self._succeed(RoomEvent(room, "retried", reason), now_s, cost)

    def _reroute(self, room: Room, reason: str, now_s: float) -> None:
        """Take back a room that decode has not begun. Nothing has failed, so nobody is doubted."""
        if room.id in self._placed:
            self.paths["rerouted"] += 1
            for successor in self._succeed(RoomEvent(room, "rerouted", reason), now_s, cost=0):
                self._place(successor, now_s)

    def _succeed(self, event: RoomEvent, now_s: float, cost: int) -> list[Room]:
        """Close a room, and park new ones for its choices. None of them takes a shortcut."""
        self._close(event)
        room, subrequest, successors = event.room, event.room.subrequest, []
        groups = (
            [[c] for c in sorted(room.choices)] if subrequest.prompt_done else [[*room.choices]]
        )
        for choices in groups:
            generated = tuple(subrequest.accepted[choices[0]])
            successor = Room(self._mint_room(), subrequest, set(choices), generated, now_s)
            successor.attempt, successor.losses = room.attempt + cost, room.losses + cost
            successor.avoid = frozenset(worker.id for worker in room.workers if cost)
            self._park(successor)
            successors.append(successor)
        return successors

    def _fail(self, subrequest: Subrequest, error: ApiError) -> None:
        if subrequest.request.outcome is None:
            subrequest.outcome, subrequest.reason = "failed", error.message
            self._end(
                subrequest.request, "failed", error, f"prompt {subrequest.index} failed", "aborted"
            )

    def _end(
        self,
        request: Request,
        outcome: State,
        error: ApiError,
        reason: str,
        others: State | None = None,
    ) -> None:
        """Stop all that is left of a request, wherever it is."""
        if request.outcome is not None:
            return
        request.outcome, request.error = outcome, error
        for subrequest in request.subrequests:
            if subrequest.outcome is None:
                subrequest.outcome, subrequest.reason = others or outcome, reason
        for room in list(request.rooms.values()):
            self._close(RoomEvent(room, room.subrequest.outcome or outcome, room.subrequest.reason))
        self._hand_over(request)

    def _hand_over(self, request: Request) -> None:
        """A client that is slow to read an ended request must not keep new ones out."""
        self.pending -= request.size
        self._unread += request.size
        request.listener.on_end(request.error)


def _overloaded(cause: str) -> ApiError:
    return ApiError(429, f"The server is overloaded: {cause}.", code="overloaded")
