"""Holds a request's rooms back in the frontend, so that it cannot flood the workers. Pure.

Contract:
- A worker reads its messages in order, so a burst of prompts would delay its heartbeat until it
  seemed dead. Only a window of prompt tokens is sent ahead of what workers have confirmed, and
  requests share that window fairly. A request with nothing in it never waits for it.
- A worker with a full queue refuses everyone. So no request or tenant may fill the queues.
- A room counts from `on_placed`, until `on_started` at the latest.
"""

from kvrelay.frontend.dispatch.request import Room
from kvrelay.frontend.dispatch.roster import Roster, Worker
from kvrelay.protocol.messages import ROLES
from kvrelay.scheduling.shares import Ledger

WINDOW_TOKENS = 65536
_ROOM_TOKENS = 256
"""What a room costs a worker to read, besides its prompt."""


class Pacing:
    def __init__(self, roster: Roster, window_tokens: int = WINDOW_TOKENS) -> None:
        self._roster = roster
        self._window_tokens = window_tokens
        self._unconfirmed: Ledger[Room] = Ledger()
        self._yet_to_confirm: dict[Room, set[Worker]] = {}
        self._queued: Ledger[Room] = Ledger()
        """The rooms on workers that have not begun to decode."""
        self._window_was_full = False
        self._crowded: set[str] = set()
        """The tenants with a whole request held back. Their later ones must not pass it."""

    @property
    def window_has_opened(self) -> bool:
        return self._window_was_full and 2 * self._unconfirmed.total <= self._window_tokens

    def begin_round(self) -> None:
        """Every request that has a room waiting is about to be tried, in order."""
        self._window_was_full = False
        self._crowded.clear()

    def holds_back(self, room: Room) -> bool:
        share, sent = room.request.share, self._unconfirmed
        if sent.of_request(share) and not sent.has_room(share, _cost(room), self._window_tokens):
            self._window_was_full = 2 * sent.total > self._window_tokens
            return True
        if room.is_retry:
            return False
        if share.tenant not in self._crowded and self._queued.leaves_room(share, self._free()):
            return False
        if not self._queued.of_request(share):
            self._crowded.add(share.tenant)
        return True

    def on_placed(self, room: Room) -> None:
        self._unconfirmed.hold(room, room.request.share, _cost(room))
        self._yet_to_confirm[room] = set(room.workers)
        self._queued.hold(room, room.request.share, 1)

    def on_confirmed(self, room: Room, worker: Worker) -> None:
        """The worker's heartbeat lists the room."""
        if workers := self._yet_to_confirm.get(room):
            workers.discard(worker)
            if not workers:
                self._unconfirmed.release(room)

    def on_started(self, room: Room) -> None:
        """It is decoding, or has closed."""
        self._yet_to_confirm.pop(room, None)
        self._unconfirmed.release(room)
        self._queued.release(room)

    def _free(self) -> int:
        """Places in the queues of the pool that has fewest."""
        free = []
        for role in ROLES:
            if loads := [worker.status.load for worker in self._roster.pool(role)]:
                waiting = max(self._queued.total, sum(load.waiting for load in loads))
                free.append(sum(load.max_waiting for load in loads) - waiting)
        return max(0, min(free, default=0))


def _cost(room: Room) -> int:
    return _ROOM_TOKENS + len(room.subrequest.prompt.tokens) + len(room.generated)
