"""How Redis's memory is shared, and the Lua that keeps to it.

    records:order    sorted set: request id -> its turn to be dropped, in ms on Redis's clock
    records:bytes    hash: request id -> the size of its record, and "" -> their sum

A Redis that reaches `maxmemory` either evicts idle sessions or refuses every write. So the large
values stop short of it: request records are dropped to make room, and then sessions are refused.
Leases and orders are small, and are written even to a Redis that something else has filled.
"""

RECORDS_BUDGET_BYTES = 64 * 2**20
_RECORDS_SHARE = 1 / 8
"""Of `maxmemory`, if that is less than the budget."""
NEW_VALUES_SHARE, GROWTH_SHARE = 0.85, 0.9
"""Up to these shares of `maxmemory`, records and new sessions are stored, and sessions grow."""
LARGEST_SHARE = 1 / 32
"""Of `maxmemory`, for one command. Redis counts its bytes before a script can refuse it."""
_RECORD_OVERHEAD_BYTES = 320
"""Its key, and its entries in the two tables."""

EVEN_IF_FULL = "#!lua flags=allow-oom\n"

MAKE_ROOM = """
local records, order, sizes =
    'kvrelay:v1:request:', 'kvrelay:v1:records:order', 'kvrelay:v1:records:bytes'
-- An account may lack INFO. Then only the budget holds.
local memory = redis.pcall('INFO', 'memory')
if type(memory) ~= 'string' then memory = '' end
local function figure(name)
    return tonumber(string.match(memory, '\\n' .. name .. ':(%d+)') or 0)
end
local maxmemory = figure('maxmemory')
local used = figure('used_memory') - figure('mem_not_counted_for_evict')

local function drop_record(id)
    local size = tonumber(redis.call('HGET', sizes, id) or 0)
    if redis.call('DEL', records .. id) == 1 then used = used - size end
    redis.call('ZREM', order, id)
    if redis.call('HDEL', sizes, id) == 1 then redis.call('HINCRBY', sizes, '', -size) end
end

-- Drop records until `size` more bytes fit in a share of maxmemory, and in the records' `budget`.
local function make_room(size, share, budget)
    while true do
        local held = tonumber(redis.call('HGET', sizes, '') or 0)
        local over_budget = budget and held + size > budget
        if not over_budget and (maxmemory == 0 or used + size <= share * maxmemory) then
            return true
        end
        local first = redis.call('ZRANGE', order, 0, 0)[1]
        if not first then
            redis.call('DEL', sizes)
            return false
        end
        drop_record(first)
    end
end
"""

SAVE_RECORDS = f"""{EVEN_IF_FULL}{MAKE_ROOM}
local ttl_ms, budget = tonumber(ARGV[1]), {RECORDS_BUDGET_BYTES}
if maxmemory > 0 then budget = math.min(budget, {_RECORDS_SHARE} * maxmemory) end
local time = redis.call('TIME')
local now_ms = time[1] * 1000 + math.floor(time[2] / 1000)
for _, id in ipairs(redis.call('ZRANGE', order, 0, now_ms, 'BYSCORE', 'LIMIT', 0, 1024)) do
    drop_record(id)
end
for i = 2, #ARGV, 3 do
    local id, is_open, record = ARGV[i], ARGV[i + 1], ARGV[i + 2]
    local size = #record + {_RECORD_OVERHEAD_BYTES}
    drop_record(id)
    if record ~= '' and make_room(size, {NEW_VALUES_SHARE}, budget) then
        redis.call('SET', records .. id, record, 'PX', ttl_ms)
        -- Those of open requests go last, since an abort from another frontend needs them.
        redis.call('ZADD', order, now_ms + ttl_ms * (1 + is_open), id)
        redis.call('HSET', sizes, id, size)
        redis.call('HINCRBY', sizes, '', size)
        redis.call('PEXPIRE', order, 2 * ttl_ms)
        redis.call('PEXPIRE', sizes, 2 * ttl_ms)
        used = used + size
    end
end
return {{maxmemory, make_room(0, {NEW_VALUES_SHARE}) and 0 or 1}}
"""
"""Takes a TTL, and an id, 1 if it is open, and the JSON of each record. An empty one is deleted.
Returns `maxmemory`, and 1 if Redis is full without any record."""
