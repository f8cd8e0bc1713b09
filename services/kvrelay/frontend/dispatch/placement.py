"""Keeps track of where each open room is: waiting in this frontend, or on its workers. Pure.

Contract:
- A room is `add`ed once, placed at most once, and `remove`d once. To go elsewhere it is replaced
  by a new room, so a late message about the old one can never be taken for news of the new one.
- A request's rooms wait in the order in which they were added, but retries first. `pacing` says
  when the next may go, and `routing.choose` picks its workers.
- A worker is charged for a room's prompt until that is computed, and for its choices until the
  room is removed.
- No room waits for longer than `pool_wait_s`, from when it is its request's next. The time in
  which it is held back, or its pool drains, does not count.
"""

from collections import OrderedDict
from collections.abc import Iterator

from kvrelay.frontend.dispatch.admission import pool_is_full
from kvrelay.frontend.dispatch.pacing import WINDOW_TOKENS, Pacing
from kvrelay.frontend.dispatch.request import Request, Room
from kvrelay.frontend.dispatch.roster import Roster, Worker
from kvrelay.frontend.dispatch.routing import (
    assign,
    choose,
    goes_alone,
    missing_capabilities,
    roles_for,
)
from kvrelay.frontend.errors import ApiError
from kvrelay.protocol.messages import ROLES


class Placement:
    def __init__(
        self, roster: Roster, pool_wait_s: float, window_tokens: int = WINDOW_TOKENS
    ) -> None:
        self._roster = roster
        self._pool_wait_s = pool_wait_s
        self.pacing = Pacing(roster, window_tokens)
        self.waiting: dict[Request, OrderedDict[int, Room]] = {}
        self.placed: dict[int, Room] = {}

    def add(self, room: Room) -> None:
        line = self.waiting.setdefault(room.request, OrderedDict())
        line[room.id] = room.request.rooms[room.id] = room.subrequest.latest = room
        line.move_to_end(room.id, last=not room.is_retry)

    def next_of(self, request: Request) -> Room | None:
        line = self.waiting.get(request)
        return next(iter(line.values())) if line else None

    def place(self, room: Room, now_s: float) -> bool:
        """Give a waiting room its workers. False, with nothing changed, if none can take it."""
        needs, request = room.needs(), room.request
        route = choose(self._roster, needs)
        if route is None:
            return False
        room.route = route
        self._stop_waiting(room)
        if following := self.next_of(request):
            following.waiting_since_s = now_s
        self.placed[room.id] = room
        self.pacing.on_placed(room)
        request.placed += 1
        request.fingerprint = room.workers[0].info.fingerprint
        if room.losses:
            request.retried_on = frozenset(worker.id for worker in room.workers)
        assign(self._roster, route, needs, room.id, now_s)
        return True

    def on_stage(self, room: Room) -> None:
        """Release a room's workers from the part of it that is now done."""
        if room.stage != "prefilling":
            room.workers[0].prompt_tokens.charge(room.id, 0)
        if room.stage == "decoding":
            self.pacing.on_started(room)
            if room.prefill:
                del room.prefill.confirmed_s[room.id]

    def remove(self, room: Room) -> list[Worker]:
        """Forget a room. Return the workers that may still have it."""
        del room.request.rooms[room.id]
        if not self.placed.pop(room.id, None):
            self._stop_waiting(room)
            return []
        self.pacing.on_started(room)
        room.request.placed -= 1
        holders = []
        for worker in room.workers:
            worker.prompt_tokens.charge(room.id, 0)
            worker.choices.charge(room.id, 0)
            if worker.confirmed_s.pop(room.id, None) is not None:
                holders.append(worker)
        return holders

    def rooms_on(self, worker: Worker) -> list[Room]:
        return [self.placed[room_id] for room_id in worker.confirmed_s]

    def confirm(self, worker: Worker, now_s: float) -> list[int]:
        """Note the rooms that a worker's heartbeat lists. Return those that it should not have."""
        strays = []
        for room_id in worker.status.rooms:
            if room_id in worker.confirmed_s:
                worker.confirmed_s[room_id] = now_s
                self.pacing.on_confirmed(self.placed[room_id], worker)
            elif room_id not in self.placed:
                strays.append(room_id)
        return strays

    def overdue(self, now_s: float) -> Iterator[tuple[Room, ApiError]]:
        """The rooms that have waited for too long, each with the error for its client."""
        draining = {role for role in ROLES if self._roster.is_draining(role)}
        for room in filter(None, map(self.next_of, list(self.waiting))):
            needs = room.needs()
            if not draining.isdisjoint((*needs.roles, *roles_for(self._roster, needs))):
                room.waiting_since_s = now_s  # A new worker may start only when the drain ends.
            elif now_s - room.waiting_since_s > self._pool_wait_s:
                yield room, self._why_unplaced(room)

    def _stop_waiting(self, room: Room) -> None:
        line = self.waiting[room.request]
        del line[room.id]
        if not line:
            del self.waiting[room.request]

    def _why_unplaced(self, room: Room) -> ApiError:
        roster, needs = self._roster, room.needs()
        alone = goes_alone(roster, needs)
        cause = roster.shortage() or "no worker has its weights and enough KV blocks"
        if needs.prefill_only and not roster.fingerprints("prefill"):
            cause = "no prefill worker has replaced the one that was lost while it computed it"
        for role in roles_for(roster, needs):
            if roster.is_full(role):
                return pool_is_full(role)
            if missing := missing_capabilities(roster, role, needs, alone=alone):
                cause = f"no {role} worker has a capability that it needs: {missing}"
        message = f"The request waited {self._pool_wait_s:g} s, and {cause}."
        return ApiError(503, message, code="no_workers")
