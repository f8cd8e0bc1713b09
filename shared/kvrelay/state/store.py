"""Everything in Redis, with commands that Redis 7.0 has.

Each key starts with `kvrelay:v1:`, where 1 is the format's version.

    workers              set of worker ids; readers prune it
    worker:<id>          a worker's control address, under a lease
    frontend:<id>        a frontend's lease
    aborts:<frontend>    list of request ids that another frontend was asked to abort
    request:<id>         JSON: a request's record and its frontend, under a TTL; see `space`
    restart:<role>       held by the one worker of a pool that may restart itself
"""

import asyncio
import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace
from redis.asyncio import BlockingConnectionPool, ConnectionPool, Redis
from redis.exceptions import (
    ClusterCrossSlotError,
    ClusterDownError,
    OutOfMemoryError,
    ReadOnlyError,
    RedisError,
    ResponseError,
)
from redis.exceptions import TimeoutError as RedisTimeoutError

from kvrelay.runtime.errors import StartupError
from kvrelay.state import space
from kvrelay.state.records import FINAL_STATES, RequestRecord

PREFIX = "kvrelay:v1:"
LEASE_S = 3
RECORD_TTL_S = 600
RESTART_LEASE_S = 120
_TIMEOUT_S = 2
_RECORDS_AT_ONCE_BYTES = 64 * 2**10
_COMMANDS = f"""{space.EVEN_IF_FULL}
local replies = {{}}
for i, command in ipairs(cjson.decode(ARGV[1])) do replies[i] = redis.call(unpack(command)) end
return replies
"""


class StoreError(Exception):
    """Redis did not do what it was asked. The message holds no password."""


class StoreFull(StoreError):
    """Redis has no memory left for a write, which was not made."""

    def __init__(self) -> None:
        super().__init__("Redis is full: raise its maxmemory, or delete sessions")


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
        self._url = url
        self._where = parts.netloc.rpartition("@")[2] or parts.path
        self.redis = Redis.from_pool(self._new_pool())
        self._closing: set[asyncio.Task[None]] = set()
        self._commands = self.redis.register_script(_COMMANDS)
        self._save_records = self.redis.register_script(space.SAVE_RECORDS)
        self.largest_value_bytes = math.inf
        self.full = False
        """Both as of the last `save_records`."""

    @classmethod
    async def connect(cls, url: str) -> Self:
        try:
            store = cls(url)
            with store.errors():
                try:
                    await store._check_server()
                except RedisTimeoutError:  # A host that is starting many services can stall.
                    await store._check_server()
        except (ValueError, TypeError) as error:
            raise StartupError(
                "--redis-url must look like redis://[[user]:password@]host:port/db, "
                "with special characters in the password percent-encoded"
            ) from error
        except StoreError as error:
            raise StartupError(str(error)) from error
        return store

    async def close(self) -> None:
        for task in self._closing:
            task.cancel()
        await self.redis.aclose()

    async def even_if_full(self, *commands: Sequence[str | int]) -> list[Any]:
        """Run commands as one step, and return their replies. Only for writes of bounded size."""
        words = [list(map(str, command)) for command in commands]
        with self.errors():
            return list(await self._commands(args=[msgspec.json.encode(words)]))

    # Workers.

    async def renew_worker(self, worker_id: str, address: str) -> None:
        await self.even_if_full(
            ("SET", f"{PREFIX}worker:{worker_id}", address, "EX", LEASE_S),
            ("SADD", f"{PREFIX}workers", worker_id),
        )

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
        key = f"{PREFIX}restart:{role}"
        (taken,) = await self.even_if_full(("SET", key, worker_id, "NX", "EX", RESTART_LEASE_S))
        return bool(taken)

    # Requests.

    async def renew_frontend(self, frontend_id: str) -> tuple[bool, list[str]]:
        """Return whether its lease still held, and the ids of the requests to abort."""
        lease, aborts = await self.even_if_full(
            ("SET", f"{PREFIX}frontend:{frontend_id}", 1, "EX", LEASE_S, "GET"),
            ("LPOP", f"{PREFIX}aborts:{frontend_id}", 1024),
        )
        return lease is not None, aborts or []

    async def save_records(self, frontend_id: str, records: Iterable[RequestRecord]) -> None:
        """Save those that there is room for, a few at a time, and learn how full Redis is."""
        batch: list[str | int | bytes] = []
        batch_bytes = 0
        for record in records:
            stored = msgspec.json.encode(_StoredRecord(frontend_id, record))
            stored = stored if len(stored) <= self.largest_value_bytes else b""
            if batch and batch_bytes + len(stored) > _RECORDS_AT_ONCE_BYTES:
                await self._save(batch)
                batch, batch_bytes = [], 0
            batch += record.id, int(record.state not in FINAL_STATES), stored
            batch_bytes += len(stored)
        await self._save(batch)

    async def _save(self, batch: list[str | int | bytes]) -> None:
        with self.errors():
            maxmemory, full = await self._save_records(args=[RECORD_TTL_S * 1000, *batch])
        self.largest_value_bytes = maxmemory * space.LARGEST_SHARE or math.inf
        self.full = bool(full)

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
            stored = await self._read(request_id)
        if stored:
            key = f"{PREFIX}aborts:{stored.frontend}"
            await self.even_if_full(("RPUSH", key, request_id), ("EXPIRE", key, RECORD_TTL_S))

    async def _read(self, request_id: str) -> _StoredRecord | None:
        data = await self.redis.get(f"{PREFIX}request:{request_id}")
        return msgspec.json.decode(data, type=_StoredRecord) if data else None

    # The connection.

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        """Every use of `redis` belongs inside this."""
        task = asyncio.current_task()
        assert task
        cancellations, pool = task.cancelling(), self.redis.connection_pool
        try:
            yield
        except OutOfMemoryError as error:
            raise StoreFull from error
        except (RedisError, OSError) as error:
            if isinstance(error, ReadOnlyError) and pool is self.redis.connection_pool:
                self._reconnect()
            raise StoreError(f"cannot use Redis at {self._where}: {error}") from error
        finally:
            # The client sends under `wait_for`, which on Python 3.11 swallows a cancellation that
            # comes just as the send ends. The caller's loop would then never stop.
            if task.cancelling() > cancellations:
                raise asyncio.CancelledError

    def _new_pool(self) -> ConnectionPool:
        # Every caller has a loop of its own, so the client itself does not retry.
        return BlockingConnectionPool.from_url(
            self._url,
            decode_responses=True,
            socket_timeout=_TIMEOUT_S,
            socket_connect_timeout=_TIMEOUT_S,
            timeout=_TIMEOUT_S,
        )

    def _reconnect(self) -> None:
        """After a failover, open connections lead to a replica, and new ones to the primary."""
        old, self.redis.connection_pool = self.redis.connection_pool, self._new_pool()
        task = asyncio.create_task(_close_when_unused(old))
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)

    async def _check_server(self) -> None:
        try:
            await self.redis.ping()
            # A cluster keeps these two keys apart, and so refuses a command that names both.
            await self.redis.exists(f"{PREFIX}workers", f"{PREFIX}pools:report")
        except ResponseError as error:
            if isinstance(error, ClusterCrossSlotError | ClusterDownError) or (
                "cluster mode" in str(error)
            ):
                raise StoreError(
                    f"Redis at {self._where} is in cluster mode, which kvrelay does not support: "
                    "use one primary, with or without replicas"
                ) from error
            raise
        try:
            await self.redis.eval("#!lua flags=no-writes\nreturn 1", 0)
        except ResponseError as error:
            raise StoreError(
                f"Redis at {self._where} must be 7.0 or later, and let this user run scripts: "
                f"{error}"
            ) from error


async def _close_when_unused(pool: ConnectionPool) -> None:
    try:
        await asyncio.sleep(3 * _TIMEOUT_S)  # To get a connection, to open it, and for a reply.
    finally:
        with contextlib.suppress(RedisError, OSError):
            await pool.disconnect()


def _orphaned(record: RequestRecord) -> RequestRecord:
    subrequests = tuple(
        each
        if each.state in FINAL_STATES
        else replace(each, state="failed", reason="its frontend was lost")
        for each in record.subrequests
    )
    return RequestRecord(record.id, "failed", subrequests)
