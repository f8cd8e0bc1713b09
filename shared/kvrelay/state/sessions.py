"""Sessions: their stored form, and the queue that lets one piece at a time change each.

A piece is one input to a session. While it waits or runs, it has a ticket in the session's queue.

    kvrelay:v1:session:<id>          JSON: the whole session, so that none of it is lost alone
    kvrelay:v1:session-queue:<id>    list of the pieces' tickets, oldest first
    kvrelay:v1:session-leases:<id>   hash: ticket -> when it lapses, in ms on Redis's own clock

Only the first ticket of a queue may write. One that has lapsed stays first until another piece
finds it in the way, and from then on its write is refused: a frontend that wakes changes nothing.

Every later release must open these keys, so they do not follow the prefix of the others.
"""

import time
from collections import OrderedDict
from typing import Literal, Protocol, cast

import msgspec
from msgspec import Struct

from kvrelay.state.space import EVEN_IF_FULL, GROWTH_SHARE, MAKE_ROOM, NEW_VALUES_SHARE
from kvrelay.state.store import LEASE_S, Store, StoreFull

FORMAT_VERSION = 1
"""A release that does not know a field drops it. So a field that matters needs a new version."""
MAX_QUEUED_PIECES = 32
"""The most pieces of one session that may be queued, counting the one that is running."""
MAX_LOCAL_SESSIONS = 1024

KeepOutput = Literal["all", "all_but_last", "none"]
Refusal = Literal["gone", "full", "lapsed"]
"""There is no such session; its queue has no room; the ticket has lost its place."""


class OpenText(Struct, frozen=True):
    """The text at the end of a context, which the next piece's text is tokenized together with."""

    start: int
    """The index of its first token."""
    text: str
    add_special_tokens: bool


class Session(Struct, frozen=True, kw_only=True):
    version: int = FORMAT_VERSION
    vocabulary: str
    """A digest of what each token id stands for."""
    keep_output: KeepOutput
    keep_stop_token: bool
    retokenize: bool
    cache_salt: str
    token_ids: tuple[int, ...] = ()
    open_text: OpenText | None = None
    prefill: str | None = None
    decode: str | None = None
    decode_tokens: int = 0
    """With the two worker ids, a hint of where the context is cached."""


class UnreadableSession(Exception):
    """What is stored is damaged, or a later release wrote it."""


class _Versioned(Struct):
    version: int


def encode(session: Session) -> bytes:
    return msgspec.json.encode(session)


def decode(stored: bytes | str) -> Session:
    try:
        version = msgspec.json.decode(stored, type=_Versioned).version
        if version == FORMAT_VERSION:
            return msgspec.json.decode(stored, type=Session)
    except msgspec.DecodeError as error:
        raise UnreadableSession(f"what is stored is damaged ({error})") from error
    raise UnreadableSession(
        f"it is stored in format {version}, and this release of kvrelay reads formats up to "
        f"{FORMAT_VERSION}"
    )


class SessionTable(Protocol):
    """Where sessions are kept. Each call is atomic, and may raise StoreError."""

    async def create(self, session_id: str, session: Session) -> bool:
        """False if there is no room for another."""

    async def read(self, session_id: str) -> Session | None: ...

    async def delete(self, session_id: str) -> bool:
        """False if there was no such session."""

    async def stand(self, session_id: str, ticket: str, *, joining: bool) -> int | Refusal:
        """Join the session's queue, or renew a place in it. Return how many tickets are ahead."""

    async def write(self, session_id: str, ticket: str, session: Session) -> Refusal | None:
        """Replace the session, if this ticket is first. It stays first, so this can be repeated."""

    async def leave(self, session_id: str, ticket: str) -> None:
        """Give up a place. When the last ticket leaves, the session's TTL starts."""


_CREATE = f"""{EVEN_IF_FULL}{MAKE_ROOM}
local stored, ttl_s = unpack(ARGV)
if not make_room(#stored, {NEW_VALUES_SHARE}) then return redis.error_reply('OOM no room') end
redis.call('SET', KEYS[1], stored, 'EX', ttl_s)
"""
_STAND = """
local session, queue, leases = unpack(KEYS)
local ticket, joining, most, lease_ms, keep_s = unpack(ARGV)
if redis.call('EXISTS', session) == 0 then return 'gone' end
local time = redis.call('TIME')
local now_ms = time[1] * 1000 + math.floor(time[2] / 1000)
local first = redis.call('LINDEX', queue, 0)
while first and first ~= ticket and tonumber(redis.call('HGET', leases, first) or 0) < now_ms do
    redis.call('LPOP', queue)
    redis.call('HDEL', leases, first)
    first = redis.call('LINDEX', queue, 0)
end
local ahead = redis.call('LPOS', queue, ticket)
if not ahead then
    if joining == '0' then return 'lapsed' end
    if redis.call('LLEN', queue) >= tonumber(most) then return 'full' end
    ahead = redis.call('RPUSH', queue, ticket) - 1
end
redis.call('HSET', leases, ticket, now_ms + lease_ms)
for _, key in ipairs(KEYS) do redis.call('EXPIRE', key, keep_s) end
return ahead
"""
_WRITE = f"""{EVEN_IF_FULL}{MAKE_ROOM}
local session, queue = unpack(KEYS)
local ticket, stored = unpack(ARGV)
if redis.call('EXISTS', session) == 0 then return 'gone' end
if redis.call('LINDEX', queue, 0) ~= ticket then return 'lapsed' end
local growth = #stored - redis.call('STRLEN', session)
if growth > 0 and not make_room(growth, {GROWTH_SHARE}) then
    return redis.error_reply('OOM no room')
end
redis.call('SET', session, stored, 'KEEPTTL')
"""
_LEAVE = """
local session, queue, leases = unpack(KEYS)
local ticket, ttl_s = unpack(ARGV)
redis.call('HDEL', leases, ticket)
if redis.call('LREM', queue, 1, ticket) == 1 and redis.call('EXISTS', queue) == 0 then
    redis.call('EXPIRE', session, ttl_s)
end
"""


class RedisSessions:
    def __init__(self, store: Store, ttl_s: int) -> None:
        self._store = store
        self._ttl_s = ttl_s
        self._create = store.redis.register_script(_CREATE)
        self._stand = store.redis.register_script(_STAND)
        self._write = store.redis.register_script(_WRITE)
        self._leave = store.redis.register_script(_LEAVE)

    async def create(self, session_id: str, session: Session) -> bool:
        with self._store.errors():
            await self._create(_keys(session_id), (self._encode(session), self._ttl_s))
        return True

    async def read(self, session_id: str) -> Session | None:
        with self._store.errors():
            stored = await self._store.redis.get(_keys(session_id)[0])
        return None if stored is None else decode(stored)

    async def delete(self, session_id: str) -> bool:
        session, *others = _keys(session_id)
        existed, _ = await self._store.even_if_full(("DEL", session), ("DEL", *others))
        return bool(existed)

    async def stand(self, session_id: str, ticket: str, *, joining: bool) -> int | Refusal:
        # However short the TTL, a session outlives the lease of a piece.
        keep_s = self._ttl_s + LEASE_S
        arguments = ticket, int(joining), MAX_QUEUED_PIECES, LEASE_S * 1000, keep_s
        with self._store.errors():
            return cast(int | Refusal, await self._stand(_keys(session_id), arguments))

    async def write(self, session_id: str, ticket: str, session: Session) -> Refusal | None:
        arguments = ticket, self._encode(session)
        with self._store.errors():
            return cast(Refusal | None, await self._write(_keys(session_id), arguments))

    async def leave(self, session_id: str, ticket: str) -> None:
        with self._store.errors():
            await self._leave(_keys(session_id), (ticket, self._ttl_s))

    def _encode(self, session: Session) -> bytes:
        stored = encode(session)
        if len(stored) > self._store.largest_value_bytes:
            raise StoreFull
        return stored


def _keys(session_id: str) -> list[str]:
    return [f"kvrelay:v1:session{kind}:{session_id}" for kind in ("", "-queue", "-leases")]


class LocalSessions:
    """For a frontend without Redis. Tickets need no lease: they die with the table."""

    def __init__(self, ttl_s: int) -> None:
        self._ttl_s = ttl_s
        self._stored: dict[str, bytes] = {}
        self._queues: dict[str, list[str]] = {}
        self._idle_since_s: OrderedDict[str, float] = OrderedDict()
        """The sessions that have no queue, oldest first."""

    async def create(self, session_id: str, session: Session) -> bool:
        self._expire()
        if len(self._stored) >= MAX_LOCAL_SESSIONS:
            return False
        self._stored[session_id] = encode(session)
        self._idle_since_s[session_id] = time.monotonic()
        return True

    async def read(self, session_id: str) -> Session | None:
        self._expire()
        return decode(self._stored[session_id]) if session_id in self._stored else None

    async def delete(self, session_id: str) -> bool:
        self._expire()
        self._queues.pop(session_id, None)
        self._idle_since_s.pop(session_id, None)
        return self._stored.pop(session_id, None) is not None

    async def stand(self, session_id: str, ticket: str, *, joining: bool) -> int | Refusal:
        self._expire()
        if session_id not in self._stored:
            return "gone"
        queue = self._queues.get(session_id, [])
        if ticket not in queue:
            if not joining:
                return "lapsed"
            if len(queue) >= MAX_QUEUED_PIECES:
                return "full"
            queue = self._queues[session_id] = [*queue, ticket]
            self._idle_since_s.pop(session_id, None)
        return queue.index(ticket)

    async def write(self, session_id: str, ticket: str, session: Session) -> Refusal | None:
        if session_id not in self._stored:
            return "gone"
        if self._queues.get(session_id, [])[:1] != [ticket]:
            return "lapsed"
        self._stored[session_id] = encode(session)
        return None

    async def leave(self, session_id: str, ticket: str) -> None:
        queue = self._queues.get(session_id, [])
        if ticket in queue:
            queue.remove(ticket)
            if not queue:
                del self._queues[session_id]
                self._idle_since_s[session_id] = time.monotonic()

    def _expire(self) -> None:
        oldest_kept_s = time.monotonic() - self._ttl_s
        while self._idle_since_s and next(iter(self._idle_since_s.values())) < oldest_kept_s:
            del self._stored[self._idle_since_s.popitem(last=False)[0]]
