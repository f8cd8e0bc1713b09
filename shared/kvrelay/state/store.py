"""Everything in Redis, with commands that Redis 7.0 has.

Each key starts with `kvrelay:v1:`, where 1 is the format's version.

    workers              set of worker ids; readers prune it
    worker:<id>          a worker's control address, under a lease
    frontend:<id>        a frontend's lease
    aborts:<frontend>    list of request ids that another frontend was asked to abort
    request:<id>         JSON: a request's record and its frontend, under a TTL
    restart:<role>       held by the one worker of a pool that may restart itself
"""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator
from typing import Self
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace
from redis.asyncio import BlockingConnectionPool, Redis
from redis.exceptions import RedisError
from redis.exceptions import TimeoutError as RedisTimeoutError

from kvrelay.runtime.errors import StartupError
from kvrelay.state.records import FINAL_STATES, RequestRecord

PREFIX = "kvrelay:v1:"
LEASE_S = 3
RECORD_TTL_S = 600
RESTART_LEASE_S = 120
_TIMEOUT_S = 2


class StoreError(Exception):
    """Redis did not do what it was asked. The message holds no password."""


class _StoredRecord(msgspec.Struct, frozen=True):
    frontend: str
    record: RequestRecord


class Store:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        stray = parts.path + parts.query.partition("=")[0] + parts.fragment
        if parts.scheme != "unix" and "@" in stray:
            # The start of the password would be taken for the address, and be logged as that.
            raise ValueError("the password holds a bare /, ? or #")
        # Every caller has a loop of its own, so the client itself does not retry.
        pool = BlockingConnectionPool.from_url(
            url,
            decode_responses=True,
            socket_timeout=_TIMEOUT_S,
            socket_connect_timeout=_TIMEOUT_S,
            timeout=_TIMEOUT_S,
        )
        self.redis = Redis.from_pool(pool)
        self._where = parts.netloc.rpartition("@")[2] or parts.path

    @classmethod
    async def connect(cls, url: str) -> Self:
        try:
            store = cls(url)
            with store.errors():
                try:
                    await store.redis.ping()
                except RedisTimeoutError:  # A host that is starting many services can stall.
                    await store.redis.ping()
        except (ValueError, TypeError) as error:
            raise StartupError(
                "--redis-url must look like redis://[[user]:password@]host:port/db, "
                "with special characters in the password percent-encoded"
            ) from error
        except StoreError as error:
            raise StartupError(str(error)) from error
        return store

    async def close(self) -> None:
        await self.redis.aclose()

    # Workers.

    async def renew_worker(self, worker_id: str, address: str) -> None:
        with self.errors():
            pipe = self.redis.pipeline()
            pipe.set(f"{PREFIX}worker:{worker_id}", address, ex=LEASE_S)
            pipe.sadd(f"{PREFIX}workers", worker_id)
            await pipe.execute()

    async def worker_addresses(self) -> list[str]:
        with self.errors():
            ids = sorted(map(str, await self.redis.smembers(f"{PREFIX}workers")))
            if not ids:
                return []
            addresses = await self.redis.mget([f"{PREFIX}worker:{each}" for each in ids])
            if lapsed := [each for each, found in zip(ids, addresses, strict=True) if not found]:
                await self.redis.srem(f"{PREFIX}workers", *lapsed)
        return [str(address) for address in addresses if address]

    async def take_restart_lease(self, role: str, worker_id: str) -> bool:
        """True for one worker of a pool at a time, so that they do not all restart at once."""
        with self.errors():
            key = f"{PREFIX}restart:{role}"
            return bool(await self.redis.set(key, worker_id, nx=True, ex=RESTART_LEASE_S))

    # Requests.

    async def sync_frontend(
        self, frontend_id: str, records: Iterable[RequestRecord]
    ) -> tuple[bool, list[str]]:
        """Renew the lease and save records. Return whether it still held, and the ids to abort."""
        with self.errors():
            pipe = self.redis.pipeline()
            pipe.set(f"{PREFIX}frontend:{frontend_id}", 1, ex=LEASE_S, get=True)
            pipe.lpop(f"{PREFIX}aborts:{frontend_id}", 1024)
            for record in records:
                stored = msgspec.json.encode(_StoredRecord(frontend_id, record))
                pipe.set(f"{PREFIX}request:{record.id}", stored, ex=RECORD_TTL_S)
            lease, aborts, *_ = await pipe.execute()
        return lease is not None, aborts or []

    async def read_record(self, request_id: str) -> RequestRecord | None:
        """A record whose frontend has lost its lease reads as failed."""
        with self.errors():
            stored = await self._read(request_id)
            if stored is None:
                return None
            if stored.record.state in FINAL_STATES:
                return stored.record
            alive = await self.redis.exists(f"{PREFIX}frontend:{stored.frontend}")
        return stored.record if alive else _orphaned(stored.record)

    async def request_abort(self, request_id: str) -> None:
        with self.errors():
            if stored := await self._read(request_id):
                key = f"{PREFIX}aborts:{stored.frontend}"
                pipe = self.redis.pipeline()
                pipe.rpush(key, request_id)
                pipe.expire(key, RECORD_TTL_S)
                await pipe.execute()

    async def _read(self, request_id: str) -> _StoredRecord | None:
        data = await self.redis.get(f"{PREFIX}request:{request_id}")
        return msgspec.json.decode(data, type=_StoredRecord) if data else None

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        """Every use of `redis` belongs inside this."""
        task = asyncio.current_task()
        assert task
        cancellations = task.cancelling()
        try:
            yield
        except (RedisError, OSError) as error:
            raise StoreError(f"cannot use Redis at {self._where}: {error}") from error
        finally:
            # The client sends under `wait_for`, which on Python 3.11 swallows a cancellation that
            # comes just as the send ends. The caller's loop would then never stop.
            if task.cancelling() > cancellations:
                raise asyncio.CancelledError


def _orphaned(record: RequestRecord) -> RequestRecord:
    subrequests = tuple(
        each
        if each.state in FINAL_STATES
        else replace(each, state="failed", reason="its frontend was lost")
        for each in record.subrequests
    )
    return RequestRecord(record.id, "failed", subrequests)
