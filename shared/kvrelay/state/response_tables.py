"""Where stored responses are kept: in Redis, or else in the one frontend.

    kvrelay:v1:response:<name>      a response's log, under a TTL
    kvrelay:v1:responses:epoch
    kvrelay:v1:responses:running    sorted set: name -> when its lease lapses, in ms
    kvrelay:v1:responses:ended      sorted set: name -> when it expires, in ms
    kvrelay:v1:responses:facts      hash: `bytes` of all logs, and each one's `size:<name>`,
                                    `ticket:<name>`, `cancel:<name>` and `ending:<name>`

Times are on Redis's own clock. Every later release must open these keys, so they do not follow the
prefix of the others.

Responses give way to all else in Redis. Beyond their own budget, they are evicted while Redis is
nearly full, so that its eviction, which would take idle sessions first, is never due to them.
"""

import secrets
import time
from typing import Any

from msgspec import structs

from kvrelay.state.responses import (
    LEASE_S,
    UNCLAIMED_GRACE_S,
    Exchange,
    MemoryTable,
    Reply,
    Write,
)
from kvrelay.state.store import Store

NEARLY_FULL = 0.8
"""The share of Redis's `maxmemory` above which responses are evicted."""
_LARGEST_SHARE = 1 / 16
"""Of `maxmemory`, for one log. Redis counts a command's bytes before the script can refuse it."""

_COMMON = """
local prefix = 'kvrelay:v1:response:'
local epoch_key, running, ended, facts = unpack(KEYS)
local function drop(name)
    local size = tonumber(redis.call('HGET', facts, 'size:' .. name) or 0)
    local existed = redis.call('DEL', prefix .. name)
    redis.call('ZREM', running, name)
    redis.call('ZREM', ended, name)
    redis.call('HDEL', facts, 'size:' .. name, 'ticket:' .. name, 'cancel:' .. name,
        'ending:' .. name)
    if size > 0 then redis.call('HINCRBY', facts, 'bytes', -size) end
    return existed, size
end
"""
_DELETE = _COMMON + "return (drop(ARGV[1]))"
_CANCEL = f"""{_COMMON}
if redis.call('ZSCORE', running, ARGV[1]) then
    redis.call('HSET', facts, 'cancel:' .. ARGV[1], 1)
end
"""
_EXCHANGE = f"""{_COMMON}
local ttl_ms, budget = tonumber(ARGV[1]), tonumber(ARGV[2])
local new_epoch, claim_ticket, claims = ARGV[3], ARGV[4], tonumber(ARGV[5])
local writes, reads, next_argument = tonumber(ARGV[6]), tonumber(ARGV[7]), 8
local function arguments(count)
    next_argument = next_argument + count
    return unpack(ARGV, next_argument - count, next_argument - 1)
end
local time = redis.call('TIME')
local now_ms = time[1] * 1000 + math.floor(time[2] / 1000)
local epoch = redis.call('GET', epoch_key) or ''

-- An account may lack INFO. Then only the budget holds.
local memory = redis.pcall('INFO', 'memory')
if type(memory) ~= 'string' then memory = '' end
local maxmemory = tonumber(string.match(memory, '\\nmaxmemory:(%d+)') or 0)
local spare = math.huge
if maxmemory > 0 then
    spare = {NEARLY_FULL} * maxmemory - string.match(memory, 'used_memory:(%d+)')
end

local function make_room(size)
    while size <= budget do
        local held = tonumber(redis.call('HGET', facts, 'bytes') or 0)
        if held + size <= budget and size <= spare then return true end
        local oldest = redis.call('ZRANGE', ended, 0, 0)[1]
        if not oldest then break end
        spare = spare + select(2, drop(oldest))
    end
    return false
end

local function write(name, ticket, its_epoch, at, data, ending_at, lease_ms)
    local key = prefix .. name
    local size = redis.call('STRLEN', key)
    at = tonumber(at)
    if size == 0 then
        drop(name)
        if its_epoch ~= '' and its_epoch == epoch then return 'gone', 0 end
        if at > 0 then return 'behind', 0 end
        if data == '' or not make_room(#data) then return 'full', 0 end
        if epoch == '' then
            epoch = new_epoch
            redis.call('SET', epoch_key, epoch)
        end
        redis.call('HSET', facts, 'ticket:' .. name, ticket)
    end
    local holder, cancel = unpack(redis.call('HMGET', facts, 'ticket:' .. name, 'cancel:' .. name))
    if holder ~= ticket then return 'lost', size end
    redis.call('ZADD', running, now_ms + lease_ms, name)
    if at > size then return 'behind', size end
    local new, fits = string.sub(data, size - at + 1), true
    if new ~= '' then
        fits = make_room(#new)
        size, spare = redis.call('APPEND', key, new), spare - #new
        redis.call('HSET', facts, 'size:' .. name, size)
        redis.call('HINCRBY', facts, 'bytes', #new)
    end
    if ending_at == '' then
        redis.call('PEXPIRE', key, ttl_ms + {UNCLAIMED_GRACE_S * 1000})
        return cancel and 'cancel' or fits and 'ok' or 'full', size
    end
    -- APPEND leaves as much again to grow into, and SET gives that back.
    redis.call('SET', key, redis.call('GET', key), 'PX', ttl_ms)
    redis.call('ZREM', running, name)
    redis.call('ZADD', ended, now_ms + ttl_ms, name)
    redis.call('HDEL', facts, 'ticket:' .. name, 'cancel:' .. name)
    redis.call('HSET', facts, 'ending:' .. name, ending_at)
    return 'ok', size
end

local function read(name, its_epoch, at, ending_only)
    if redis.call('EXISTS', prefix .. name) == 0 then return false end
    if its_epoch ~= epoch then at = 0 end
    if ending_only == '1' then at = redis.call('HGET', facts, 'ending:' .. name) or 0 end
    return redis.call('GETRANGE', prefix .. name, at, -1)
end

for _, name in ipairs(redis.call('ZRANGE', ended, 0, now_ms, 'BYSCORE', 'LIMIT', 0, 1024)) do
    drop(name)
end
make_room(0)
local written, found, claimed = {{}}, {{}}, {{}}
for i = 1, writes do written[i] = {{write(arguments(7))}} end
for i = 1, reads do found[i] = read(arguments(4)) end
for _, name in ipairs(redis.call('ZRANGE', running, 0, now_ms, 'BYSCORE', 'LIMIT', 0, claims)) do
    local log = redis.call('GET', prefix .. name)
    if log then
        redis.call('HSET', facts, 'ticket:' .. name, claim_ticket)
        redis.call('ZADD', running, now_ms + {round(LEASE_S * 1000)}, name)
        table.insert(claimed, {{name, log}})
    else
        drop(name)
    end
end
return {{epoch, maxmemory, written, found, claimed}}
"""
_KEYS = [f"kvrelay:v1:responses:{kind}" for kind in ("epoch", "running", "ended", "facts")]


class RedisResponses:
    def __init__(self, store: Store, ttl_s: float, budget_bytes: int) -> None:
        self._store = store
        self._limits = round(ttl_s * 1000), budget_bytes
        self._maxmemory = 0
        """As of the last exchange. 0 is no limit."""
        self._exchange = store.redis.register_script(_EXCHANGE)
        self._cancel = store.redis.register_script(_CANCEL)
        self._delete = store.redis.register_script(_DELETE)

    async def exchange(self, exchange: Exchange) -> Reply:
        arguments: list[Any] = [*self._limits, secrets.token_hex(8)]
        arguments += exchange.ticket, exchange.claims, len(exchange.writes), len(exchange.reads)
        for write in map(self._within_limit, exchange.writes):
            ending_at = "" if write.ending_at is None else write.ending_at
            arguments += write.name, write.ticket, write.epoch, write.at, write.data
            arguments += ending_at, round(write.lease_s * 1000)
        for read in exchange.reads:
            arguments += read.name, read.epoch, read.at, int(read.ending_only)
        with self._store.errors():
            epoch, self._maxmemory, written, found, claimed = await self._exchange(_KEYS, arguments)
        return Reply(
            epoch,
            [(outcome, size) for outcome, size in written],
            [None if log is None else log.encode() for log in found],
            [(name, log.encode()) for name, log in claimed],
        )

    async def cancel(self, name: str) -> None:
        with self._store.errors():
            await self._cancel(_KEYS, [name])

    async def delete(self, name: str) -> bool:
        with self._store.errors():
            return bool(await self._delete(_KEYS, [name]))

    def _within_limit(self, write: Write) -> Write:
        """A new log that is too large goes without its data, and the script refuses it."""
        too_large = not write.epoch and 0 < self._maxmemory * _LARGEST_SHARE < len(write.data)
        return structs.replace(write, data=b"") if too_large else write


class LocalResponses:
    """For a frontend without Redis."""

    def __init__(self, ttl_s: float, budget_bytes: int) -> None:
        self._table = MemoryTable("local", ttl_s, budget_bytes)

    async def exchange(self, exchange: Exchange) -> Reply:
        return self._table.exchange(exchange, time.monotonic())

    async def cancel(self, name: str) -> None:
        self._table.cancel(name)

    async def delete(self, name: str) -> bool:
        return self._table.delete(name)
