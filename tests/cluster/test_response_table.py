"""Redis keeps the rules of the table that the simulator runs, and gives sessions precedence."""

import asyncio
import random
from collections import Counter

from harness.redis_server import LocalRedis
from kvrelay.state.response_tables import RedisResponses
from kvrelay.state.responses import Exchange, MemoryTable, Read, Write
from kvrelay.state.sessions import RedisSessions
from kvrelay.state.store import Store
from tests.cluster.test_session_table import session_of

LONG_S = 1000
BUDGET_BYTES = 400


def ended(name, size_bytes):
    return Exchange([Write(name, "", "", 0, b"x" * size_bytes, ending_at=0)])


def test_redis_and_memory_agree_on_every_step(empty_database):
    async def compare(seed, store, outcomes):
        await store.redis.flushdb()
        rng, epochs = random.Random(seed), {"": "", "earlier": "earlier", "now": "unknown"}
        redis = RedisResponses(store, LONG_S, BUDGET_BYTES)
        memory = MemoryTable("now", LONG_S, BUDGET_BYTES)

        async def both(make):
            theirs, ours = await redis.exchange(make(epochs.get)), memory.exchange(make(str), 0)
            assert (theirs.written, theirs.read) == (ours.written, ours.read)
            assert sorted(theirs.claimed) == sorted(ours.claimed)
            outcomes.update([each for each, _ in ours.written] + ["claimed"] * len(ours.claimed))
            epochs["now"] = theirs.epoch
            return ours

        await both(lambda _: ended("first", 1))
        for _ in range(150):
            name, ticket = rng.choice("abcdef"), rng.choice("112")
            epoch, size = rng.choice(list(epochs)), len(memory.logs.get(name, b""))
            at, data = max(0, size + rng.choice((0, 0, 0, -5, 5))), b"x" * rng.randint(1, 90)
            ending_at, lease_s = rng.choice((None, None, None, at)), rng.choice((0, LONG_S))
            only = rng.random() < 0.3
            action = rng.choices(("write", "read", "claim", "cancel", "delete"), (9, 3, 1, 1, 1))[0]
            if action == "write":
                rest = at, data, ending_at, lease_s
                await both(lambda e: Exchange([Write(name, ticket, e(epoch), *rest)]))  # noqa: B023
                await asyncio.sleep(0.002 * (ending_at is not None))  # Redis orders them by ms.
            elif action == "read":
                where = (0, True) if only else (at, False)
                await both(lambda e: Exchange(reads=[Read(name, e(epoch), *where)]))  # noqa: B023
            elif action == "claim":
                reply = await both(lambda _: Exchange(claims=9, ticket=ticket))  # noqa: B023
                # A long lease, so that none lapses by Redis's clock.
                held = [Write(n, ticket, "", 0, log, None, LONG_S) for n, log in reply.claimed]
                await both(lambda _: Exchange(held))  # noqa: B023
            elif action == "cancel":
                await redis.cancel(name)
                memory.cancel(name)
            else:
                assert await redis.delete(name) == memory.delete(name)
        counted = await store.redis.hget("kvrelay:v1:responses:facts", "bytes")
        assert int(counted) == sum(map(len, memory.logs.values()))

    async def run():
        store, outcomes = await Store.connect(empty_database()), Counter()
        for seed in range(6):
            await compare(seed, store, outcomes)
        await store.close()
        return outcomes

    assert set(asyncio.run(run())) == {"ok", "cancel", "full", "behind", "lost", "gone", "claimed"}


def test_an_ended_response_expires_and_gives_its_bytes_back(empty_database):
    memory = MemoryTable("now", ttl_s=5, budget_bytes=BUDGET_BYTES)
    memory.exchange(ended("a", 9), now_s=0)
    look = Exchange(reads=[Read("a")])
    assert [memory.exchange(look, now_s).read for now_s in (4, 5)] == [[b"x" * 9], [None]]

    async def run():
        store = await Store.connect(empty_database())
        table = RedisResponses(store, ttl_s=0.01, budget_bytes=BUDGET_BYTES)
        await table.exchange(ended("a", 9))
        while await store.redis.exists("kvrelay:v1:response:a"):
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.01)  # The index's clock may be a millisecond behind the key's.
        assert (await table.exchange(look)).read == [None]
        assert await store.redis.hgetall("kvrelay:v1:responses:facts") == {"bytes": "0"}
        await store.close()

    asyncio.run(asyncio.wait_for(run(), 60))


def test_responses_never_cost_an_idle_session_its_place():
    async def run(url):
        store = await Store.connect(url)
        sessions = RedisSessions(store, LONG_S)
        table = RedisResponses(store, LONG_S, budget_bytes=2**30)
        idle = session_of(*range(20_000))
        for number in range(10):
            await sessions.create(f"old {number}", idle)
        for number in range(100):
            assert (await table.exchange(ended(str(number), 200_000))).written[0][0] == "ok"
        assert (await table.exchange(ended("vast", 2**23))).written == [("full", 0)]
        # New sessions take their room from responses too, at any frontend's next look for leases.
        for number in range(20):
            await sessions.create(f"new {number}", idle)
            await table.exchange(Exchange())

        oldest, newest = (await table.exchange(Exchange(reads=[Read("0"), Read("99")]))).read
        assert oldest is None and newest
        assert await sessions.read("old 0") == idle
        assert (await store.redis.info("stats"))["evicted_keys"] == 0
        await store.close()

    with LocalRedis("--maxmemory", "10mb", "--maxmemory-policy", "volatile-lru") as redis:
        asyncio.run(run(redis.url))
