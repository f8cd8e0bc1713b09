"""A Redis that is full, that fails over, or that is a cluster."""

import asyncio
import contextlib

import pytest
from redis import Redis

from harness.ports import free_port
from harness.redis_server import LocalRedis, Relay, fill
from kvrelay.runtime.errors import StartupError
from kvrelay.state.pools import ControllerReport, RedisScalingStore, ResizeOrder
from kvrelay.state.records import RequestRecord, SubrequestRecord
from kvrelay.state.sessions import RedisSessions, Session
from kvrelay.state.store import Store, StoreError, StoreFull

pytestmark = pytest.mark.cluster


def session(tokens=0):
    return Session(
        vocabulary="v",
        keep_output="all",
        keep_stop_token=False,
        retokenize=False,
        cache_salt="",
        token_ids=(12345,) * tokens,
    )


def record(name, prompts=1, state="done"):
    workers = "prefill-0123456789ab", "decode-0123456789ab"
    parts = [SubrequestRecord(i, str(2**62), 1, state, None, *workers) for i in range(prompts)]
    return RequestRecord(name, state, tuple(parts))


def run(url, scene):
    async def connected():
        store = await Store.connect(url)
        try:
            await scene(store)
        finally:
            await store.close()

    asyncio.run(connected())


def test_discovery_aborts_orders_and_deletion_work_in_a_redis_that_something_else_has_filled():
    async def scene(store):
        sessions, pools = RedisSessions(store, 60), RedisScalingStore(store)
        await sessions.create("old", session())
        await store.save_records("frontend", [record("open", state="decoding")])
        fill(redis.url)

        await store.renew_worker("worker", "tcp://there")
        assert await store.worker_addresses() == ["tcp://there"]
        assert [await store.take_restart_lease("decode", name) for name in "ab"] == [True, False]
        await store.request_abort("open")
        assert await store.renew_frontend("frontend") == (False, ["open"])
        assert await pools.publish(ControllerReport("up", "up", "manual", {}, {}))
        await pools.submit(order := ResizeOrder("1", {"decode": 2}))
        assert await pools.take_orders() == [order]
        with pytest.raises(StoreFull, match="maxmemory"):
            await sessions.create("new", session())
        with pytest.raises(StoreFull):
            await sessions.stand("old", "ticket", joining=True)
        await store.save_records("frontend", [record("next")])
        assert store.full
        assert [await sessions.delete("old") for _ in range(2)] == [True, False]

    with LocalRedis() as redis:
        run(redis.url, scene)


@pytest.mark.parametrize("policy", ["volatile-lru", "noeviction"])
def test_records_give_way_to_sessions_and_no_session_is_evicted(policy):
    async def scene(store):
        sessions = RedisSessions(store, 60)
        await store.save_records("frontend", [record("open", state="decoding")])
        for number in range(20):
            await sessions.create(str(number), session(1000))
        await store.save_records("frontend", [record(f"batch{i}", 500) for i in range(64)])
        kept = [bool(await store.read_record(name)) for name in ("open", "batch0", "batch63")]
        assert (kept, store.full) == ([True, False, True], False)

        with pytest.raises(StoreFull):
            for number in range(20, 1000):
                await sessions.create(str(number), session(5000))
        assert await store.read_record("batch63") is None
        await store.save_records("frontend", [record(f"late{i}", 500) for i in range(16)])
        assert await sessions.stand("0", "ticket", joining=True) == 0
        assert await sessions.write("0", "ticket", session(1100)) is None
        assert all([await sessions.read(str(each)) for each in range(number)])
        assert (await store.redis.info("stats"))["evicted_keys"] == 0

    with LocalRedis("--maxmemory", "5mb", "--maxmemory-policy", policy) as redis:
        run(redis.url, scene)


def test_one_readonly_reply_moves_every_connection_to_the_new_primary():
    async def scene(store):
        await asyncio.gather(*(store.renew_worker("worker", "tcp://old") for _ in range(8)))
        relay.target = new
        with Redis.from_url(old.url) as client:
            client.replicaof(new.host, new.port)
        with contextlib.suppress(StoreError):
            await store.renew_frontend("frontend")
        await asyncio.gather(*(store.renew_worker("worker", "tcp://new") for _ in range(8)))
        assert await store.worker_addresses() == ["tcp://new"]

    # The delay holds off replication, which would write a file in the current folder.
    with (
        LocalRedis() as old,
        LocalRedis("--repl-diskless-sync-delay", "600") as new,
        Relay(old) as relay,
    ):
        run(relay.url, scene)


@pytest.mark.parametrize("database", [0, 1])
def test_cluster_mode_is_refused_by_name(tmp_path, database):
    options = "--cluster-enabled", "yes", "--cluster-port", str(free_port()), "--dir", tmp_path
    with LocalRedis(*options) as redis, Redis.from_url(redis.url) as client:
        for _ in ("without slots", "with them"):
            with pytest.raises(StartupError, match="is in cluster mode"):
                asyncio.run(Store.connect(f"redis://{redis.host}:{redis.port}/{database}"))
            client.execute_command("CLUSTER", "FLUSHSLOTS")
            client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
