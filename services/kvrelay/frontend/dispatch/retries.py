"""Decides when a room is taken from its workers, what that costs, and what replaces it. Pure.

Contract:
- The `after_*` methods turn an event into retries. They close no room and send nothing. Carry out
  each retry before drawing the next, which is judged on the state that the last one left.
- Only a `lost` room costs an attempt. A sub-request fails once `max_attempts` are lost in a row,
  with no progress between them.
- The replacements of a room go on from the tokens that were accepted, so no client sees a retry.
- Last attempts run one request at a time, on probation. Otherwise a request that kills workers
  would use up the last attempts of the requests that ran beside it.
- A request whose prompt was being computed when it lost its prefill worker stays with that pool.
  If the prompt is the cause, it would break every stream of a decode worker.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from kvrelay.frontend.dispatch.request import Request, Room
from kvrelay.frontend.dispatch.roster import Roster, Worker
from kvrelay.frontend.dispatch.routing import choose
from kvrelay.frontend.errors import ApiError
from kvrelay.protocol.messages import Failure

DRAIN_GRACE_S = 5.0
"""How long a draining worker keeps rooms that another could take. Moving one costs a recompute."""

Cause = Literal["lost", "moved", "rerouted"]
"""Something failed; a worker is draining or declined the room; or decode was to compute the prompt
itself, has not begun, and prefill should do it after all."""


@dataclass(frozen=True, slots=True)
class Retry:
    room: Room
    cause: Cause
    reason: str


class Retries:
    def __init__(
        self, roster: Roster, max_attempts: int, timeout_s: float, mint_room: Callable[[], int]
    ) -> None:
        """`timeout_s` is how long a room or a token may be missing before it counts as lost."""
        self._roster = roster
        self._max_attempts = max_attempts
        self._timeout_s = timeout_s
        self._mint_room = mint_room
        self.on_probation: Request | None = None

    # When.

    def after_failure(self, worker: Worker, room: Room, failure: Failure, now_s: float) -> Retry:
        """A worker has lost or declined a room."""
        declined = failure.kind == "declined"
        if declined and room.route.shortcut and room.stage == "queued":
            return Retry(room, "rerouted", failure.reason)
        if failure.unreachable:
            worker.severed_s[failure.unreachable] = now_s
        return Retry(room, "moved" if declined else "lost", failure.reason)

    def after_silence(self, worker: Worker, rooms: Iterable[Room]) -> Iterator[Retry]:
        """A worker with these rooms has stopped answering."""
        cause: Cause = "moved" if worker.state == "draining" else "lost"
        return (Retry(room, cause, f"worker {worker.id} stopped answering") for room in rooms)

    def after_tick(self, placed: Iterable[Room], now_s: float) -> Iterator[Retry]:
        for room in placed:
            if room.gap_since_s is not None and now_s - room.gap_since_s > self._timeout_s:
                yield Retry(room, "lost", "a token was lost on its way")

    def after_heartbeat(self, worker: Worker, rooms: list[Room], now_s: float) -> Iterator[Retry]:
        """A worker that should have these rooms has sent its status."""
        status, since_s = worker.status, worker.draining_since_s
        leaving = since_s is not None and now_s - since_s > DRAIN_GRACE_S
        # Worked out first, since each retry makes the room's other worker a suspect for a moment.
        movable = {room.id for room in rooms if leaving and self._can_move(room, worker)}
        for room in rooms:
            confirmed_s = worker.confirmed_s.get(room.id, now_s)
            if status.state == "stuck":
                yield Retry(room, "lost", f"worker {worker.id} is stuck")
            elif status.ping_s - confirmed_s > self._timeout_s:
                drained = any(each.state == "draining" for each in room.workers)
                reason = f"worker {worker.id} lost the room"
                yield Retry(room, "moved" if drained else "lost", reason)
            elif room.id in movable:
                yield Retry(room, "moved", f"worker {worker.id} is draining")
            elif self._can_return_to_prefill(room) and room.id in status.rooms:
                yield Retry(room, "rerouted", "the prefill pool is back")

    def _can_move(self, room: Room, worker: Worker) -> bool:
        """A room leaves prefill only for another prefill worker: decode would be slower still."""
        route = choose(self._roster, room.needs())
        return route is not None and (worker is room.decode or route.prefill is not None)

    def _can_return_to_prefill(self, room: Room) -> bool:
        """Whether a room queues on decode for want of a prefill worker, and there is one now."""
        if room.stage != "queued" or room.route.path != "alone":
            return False
        if not any(worker.available for worker in self._roster.pool("prefill")):
            return False
        route = choose(self._roster, room.needs())
        return route is not None and route.prefill is not None

    # At what cost, and with what.

    def suspect(self, retry: Retry, now_s: float) -> list[Worker]:
        """Keep new rooms from the room's workers until they answer a ping. Return whom to ping.

        Either may be the cause, and may not yet have been silent for long enough to show it.
        """
        if retry.cause == "rerouted":
            return []
        suspects = [worker for worker in retry.room.workers if not worker.suspected]
        for worker in suspects:
            worker.suspected_s = now_s
        return suspects

    def exhausted(self, retry: Retry) -> ApiError | None:
        """The error for the client, if the room has just lost its last attempt."""
        room = retry.room
        if retry.cause != "lost" or room.losses + 1 < self._max_attempts:
            return None
        index = room.subrequest.index
        message = f"Prompt {index} failed on attempt {room.attempt}: {retry.reason}."
        return ApiError(503, message, code="attempts_exhausted")

    def replacements(self, retry: Retry, now_s: float) -> list[Room]:
        """New rooms for the choices that have not ended. None of them takes a shortcut."""
        room, subrequest, lost = retry.room, retry.room.subrequest, retry.cause == "lost"
        if lost and room.prefill and room.stage == "prefilling":
            room.request.prefill_only = True
        # Once choices have tokens of their own, they no longer share a sequence.
        groups = [{c} for c in sorted(room.choices)] if subrequest.prompt_done else [room.choices]
        return [
            Room(
                self._mint_room(),
                subrequest,
                set(choices),
                generated=tuple(subrequest.accepted[min(choices)]),
                waiting_since_s=now_s,
                attempt=room.attempt + lost,
                losses=room.losses + lost,
                avoid=frozenset(worker.id for worker in room.workers if lost),
            )
            for choices in groups
        ]

    # Probation.

    def holds_back(self, room: Room) -> bool:
        """Whether a room must wait for another request's last attempt to end."""
        return self._is_last_attempt(room) and self.on_probation not in (None, room.request)

    def on_placed(self, room: Room) -> None:
        if self._is_last_attempt(room):
            self.on_probation = room.request

    def end_probation(self) -> bool:
        """True if the request on probation has just made progress or ended."""
        request = self.on_probation
        if request is None or any(map(self._is_last_attempt, request.rooms.values())):
            return False
        self.on_probation = None
        return True

    def _is_last_attempt(self, room: Room) -> bool:
        return 0 < room.losses == self._max_attempts - 1
