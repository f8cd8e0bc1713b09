"""The lock that a session's pieces take in order, whichever frontends they reach.

Each piece has a ticket in the session's queue, and holds the lock once that is first. A task of its
own renews the ticket and removes it. A disconnect cancels the response and not that task, so no
ticket is left behind for others to wait out.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from weakref import WeakValueDictionary

from kvrelay.frontend.errors import ApiError
from kvrelay.runtime.settings import FrontendSettings
from kvrelay.state.sessions import (
    MAX_QUEUED_PIECES,
    Refusal,
    Session,
    SessionTable,
    UnreadableSession,
)
from kvrelay.state.store import LEASE_S, StoreError, StoreFull

_MIN_POLL_S = 0.01
_RENEW_S = 0.25


class _LocalQueue:
    """What the pieces of one session share within this frontend."""

    def __init__(self) -> None:
        self.joining = asyncio.Lock()
        """Pieces join one at a time: calls on two connections could reach Redis in any order."""
        self.outages = 0
        """Counts failed joins. One fails all that wait to join, so none waits for a timeout."""
        self.moved = asyncio.Event()
        """Set, and replaced, when a piece leaves. Those of other frontends are polled for."""


class SessionLock:
    """One piece's claim on its session."""

    def __init__(self, table: SessionTable, session_id: str, local: _LocalQueue) -> None:
        self._table = table
        self._session_id = session_id
        self._local = local
        self._ticket = secrets.token_hex(8)
        self._decided = asyncio.Event()
        self._over = asyncio.Event()
        self.error: ApiError | None = None
        """Why the lock was not granted, or was lost."""
        self.when_lost: Callable[[], Awaitable[object]] | None = None

    async def wait(self) -> Session:
        """Wait for the earlier pieces, and return the session as they left it."""
        await self._decided.wait()
        if self.error:
            raise self.error
        return await read_session(self._table, self._session_id)

    async def commit(self, session: Session) -> None:
        """A write that got no reply may have happened, so it is repeated until one comes."""
        deadline_s, in_doubt = time.monotonic() + LEASE_S, False
        while time.monotonic() < deadline_s:
            try:
                refusal = await self._table.write(self._session_id, self._ticket, session)
            except StoreError as error:
                if isinstance(error, StoreFull) and not in_doubt:
                    raise _full(error) from error
                in_doubt = True
                await asyncio.sleep(_RENEW_S)
                continue
            if refusal is None:
                self.end()
                return
            if refusal == "gone" or not in_doubt:
                raise refused(refusal)
            break
        message = (
            "Redis did not confirm this piece. It was applied whole or not at all: "
            "read the session to see which."
        )
        raise ApiError(503, message, code="piece_unconfirmed")

    def end(self) -> None:
        self._over.set()

    async def keep_ticket(self, timeout_s: float) -> None:
        try:
            with storage_errors():
                await self._queue(timeout_s)
            self._decided.set()
            await self._hold()
        except ApiError as error:
            self.error = error
        finally:
            self._decided.set()
            with contextlib.suppress(StoreError):  # Then the ticket lapses.
                await self._table.leave(self._session_id, self._ticket)
            self._local.moved.set()
            self._local.moved = asyncio.Event()

    async def _queue(self, timeout_s: float) -> None:
        started_s = advanced_s = time.monotonic()
        moved, ahead = self._local.moved, await self._join()
        while ahead and not self._over.is_set():
            now_s = time.monotonic()
            if now_s - started_s > timeout_s:
                message = f"The piece waited {timeout_s:g} s for the session's earlier pieces."
                raise ApiError(504, message, code="deadline_exceeded")
            # Look often near the front of a queue that moves, and seldom behind a long answer.
            await _wait(moved, min(max(ahead * _MIN_POLL_S, (now_s - advanced_s) / 10), _RENEW_S))
            moved, before, ahead = self._local.moved, ahead, await self._stand(joining=False)
            if ahead < before:
                advanced_s = time.monotonic()

    async def _join(self) -> int:
        local, outages = self._local, self._local.outages
        async with local.joining:
            if local.outages > outages:
                raise StoreError("Redis has just failed the piece before this one")
            try:
                return await self._stand(joining=True)
            except StoreError:
                local.outages += 1
                raise

    async def _hold(self) -> None:
        while not await _wait(self._over, _RENEW_S):
            try:
                await self._stand(joining=False)
            except StoreError:
                pass  # Generation outlives an outage. Only the commit needs Redis.
            except ApiError as error:
                self.error = error
                if self.when_lost:
                    with contextlib.suppress(ApiError):
                        await self.when_lost()

    async def _stand(self, *, joining: bool) -> int:
        ahead = await self._table.stand(self._session_id, self._ticket, joining=joining)
        if isinstance(ahead, str):
            raise refused(ahead)
        return ahead


class SessionLocks:
    def __init__(self, table: SessionTable, settings: FrontendSettings) -> None:
        self._table = table
        self._settings = settings
        self._local_queues: WeakValueDictionary[str, _LocalQueue] = WeakValueDictionary()
        self._keepers: set[asyncio.Task[None]] = set()

    @contextlib.contextmanager
    def take(self, session_id: str) -> Iterator[SessionLock]:
        """Join a session's queue, and leave it at the end of the block."""
        lock = SessionLock(
            self._table, session_id, self._local_queues.setdefault(session_id, _LocalQueue())
        )
        keeper = asyncio.create_task(lock.keep_ticket(self._settings.request_timeout_s))
        self._keepers.add(keeper)
        keeper.add_done_callback(self._keepers.discard)
        try:
            yield lock
        finally:
            lock.end()


async def read_session(table: SessionTable, session_id: str) -> Session:
    with storage_errors():
        session = await table.read(session_id)
    if session is None:
        raise refused("gone")
    return session


@contextlib.contextmanager
def storage_errors() -> Iterator[None]:
    try:
        yield
    except StoreFull as error:
        raise _full(error) from error
    except StoreError as error:
        message = "Redis, which holds the sessions, is unreachable or refuses the command."
        raise ApiError(503, message, code="redis_unavailable") from error
    except UnreadableSession as error:
        message = f"The session cannot be opened: {error}."
        raise ApiError(409, message, code="session_incompatible") from error


def _full(error: StoreFull) -> ApiError:
    return ApiError(503, f"Nothing was stored, because {error}.", code="redis_unavailable")


def refused(refusal: Refusal) -> ApiError:
    if refusal == "gone":
        message = "No session has this id: it has expired, was deleted or was lost."
        return ApiError(404, message, code="session_not_found")
    if refusal == "full":
        message = f"The session already has {MAX_QUEUED_PIECES} pieces running or queued."
        return ApiError(429, message, code="session_busy")
    message = (
        f"The piece was not applied: its frontend was out of touch with Redis for {LEASE_S} s, "
        "and a later piece took its turn."
    )
    return ApiError(409, message, code="piece_superseded")


async def _wait(event: asyncio.Event, timeout_s: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
    return event.is_set()
