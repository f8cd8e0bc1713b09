"""Keeps request records here and in Redis, and brings back worker addresses and aborts.

Requests never wait for Redis. One background loop does all the writing, and after an outage it
writes everything again.
"""

import asyncio
import contextlib
import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping

from kvrelay.frontend.dispatch.request import Request
from kvrelay.frontend.errors import ApiError
from kvrelay.runtime.clock import HEARTBEAT_S
from kvrelay.state.records import FINAL_STATES, RequestRecord
from kvrelay.state.store import LEASE_S, RECORD_TTL_S, Store, StoreError, StoreFull

log = logging.getLogger(__name__)

KEPT_SUBREQUESTS = 8192
"""How many ended sub-requests this process remembers itself."""
_COALESCE_S = 0.02
"""The pause between two syncs, in which changes gather."""
_IDLE_SYNC_S = 0.5
_DISCOVERY_S = 0.5
"""How often workers' addresses are read again. While a pool lacks workers, it is at every sync."""


class RecordKeeper:
    def __init__(
        self,
        own_id: str,
        store: Store | None,
        requests: Mapping[str, Request],
        abort: Callable[[str], None],
        shortage: Callable[[], object] = lambda: None,
    ) -> None:
        """`requests` is the dispatcher's table. `shortage` is true while a pool lacks workers."""
        self._own_id = own_id
        self._store = store
        self._requests = requests
        self._abort = abort
        self._shortage = shortage
        self._discovered_s = float("-inf")
        self.worker_addresses: list[str] = []
        """The workers' addresses, as last read from Redis."""
        self.reachable = True
        """Whether the last exchange with Redis worked."""
        self._ended: OrderedDict[str, RequestRecord] = OrderedDict()
        self._ended_subrequests = 0
        self._unsaved: set[str] = set()
        """The ids of requests whose records Redis has yet to get."""
        self._changed = asyncio.Event()

    def note(self, request: Request) -> None:
        """A request's record has changed."""
        if self._store:
            self._unsaved.add(request.id)
            self._changed.set()
        if request.outcome and request.id not in self._ended:
            self._ended[request.id] = request.record()
            self._ended_subrequests += len(request.subrequests)
            while self._ended_subrequests > KEPT_SUBREQUESTS:
                request_id, oldest = self._ended.popitem(last=False)
                self._ended_subrequests -= len(oldest.subrequests)
                self._unsaved.discard(request_id)

    async def read(self, request_id: str) -> RequestRecord | None:
        if record := self._own_record(request_id):
            return record
        try:
            return await self._store.read_record(request_id) if self._store else None
        except StoreError as error:
            raise _unavailable() from error

    async def abort(self, request_id: str) -> RequestRecord | None:
        """Abort a request of any frontend, and return its record once that has taken effect."""
        self._abort(request_id)
        record = await self.read(request_id)
        if record is None or record.state in FINAL_STATES or self._store is None:
            return record
        try:
            await self._store.request_abort(request_id)
        except StoreError as error:
            raise _unavailable() from error
        deadline_s = time.monotonic() + LEASE_S
        while record and record.state not in FINAL_STATES and time.monotonic() < deadline_s:
            await asyncio.sleep(2 * _COALESCE_S)
            record = await self.read(request_id)
        return record

    async def run(self) -> None:
        if self._store is None:
            return
        refreshed_s = time.monotonic()
        while True:
            if time.monotonic() - refreshed_s > RECORD_TTL_S / 4:
                refreshed_s = time.monotonic()
                self._unsaved.update(self._requests)
            try:
                await self._sync(self._store)
            except StoreError as error:
                if self.reachable:
                    log.warning("%s; going on with the known workers", error)
                self.reachable = False
                await asyncio.sleep(HEARTBEAT_S)
                continue
            if not self.reachable:
                log.info("Redis is back")
            self.reachable = True
            await asyncio.sleep(_COALESCE_S)
            with contextlib.suppress(TimeoutError):
                # With no request of its own, it has no abort to expect.
                async with asyncio.timeout(HEARTBEAT_S if self._requests else _IDLE_SYNC_S):
                    await self._changed.wait()

    async def close(self) -> None:
        if self._store:
            with contextlib.suppress(StoreError):
                await self._sync(self._store)

    async def _sync(self, store: Store) -> None:
        self._changed.clear()
        had_lease, aborts = await store.renew_frontend(self._own_id)
        if not had_lease:  # Redis may have restarted empty.
            self._unsaved.update(self._requests)
        for request_id in aborts:
            self._abort(request_id)
        due = time.monotonic() - self._discovered_s >= _DISCOVERY_S
        if due or self._unsaved:
            await self._save(store)
        if due or self._shortage():
            self.worker_addresses = await store.worker_addresses()
            self._discovered_s = time.monotonic() if due else self._discovered_s

    async def _save(self, store: Store) -> None:
        saving, self._unsaved, was_full = self._unsaved, set(), store.full
        records = (record for key in saving if (record := self._own_record(key)))
        try:
            await store.save_records(self._own_id, records)
        except BaseException:
            self._unsaved.update(
                key for key in saving if key in self._requests or key in self._ended
            )
            raise
        if store.full and not was_full:
            log.warning("%s. It takes no new sessions or request records", StoreFull())
        elif was_full and not store.full:
            log.info("Redis has room again")
            self._unsaved.update(self._requests)

    def _own_record(self, request_id: str) -> RequestRecord | None:
        request = self._requests.get(request_id)
        return request.record() if request else self._ended.get(request_id)


def _unavailable() -> ApiError:
    message = "Redis is unreachable, and this frontend does not know the request itself."
    return ApiError(503, message, code="redis_unavailable")
