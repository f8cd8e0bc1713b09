"""The controller on a real Redis, with sizes that are only numbers."""

import asyncio
import logging
from dataclasses import replace

import pytest

from harness.redis_server import LocalRedis
from kvrelay.operator.controller import Controller
from kvrelay.operator.driver import DriverError
from kvrelay.operator.policy import Bounds
from kvrelay.operator.watcher import FRESH_S, Watcher
from kvrelay.state.pools import RedisScalingStore, ResizeOrder
from kvrelay.state.store import Store
from tests.scaling.test_planner import POLICY, heartbeats


class Numbers:
    name = "numbers"

    def __init__(self):
        self.set = {"prefill": 1, "decode": 1}

    async def sizes(self):
        return dict(self.set)

    async def resize(self, changes):
        self.set |= changes

    def trouble(self, role):
        return None


@pytest.fixture
def redis():
    with LocalRedis() as server:
        yield server


def run(redis, scenario):
    async def main():
        store = await Store.connect(redis.url)
        try:
            await scenario(RedisScalingStore(store))
        finally:
            await store.close()

    asyncio.run(main())


@pytest.mark.parametrize(
    ("mode", "size", "line"),
    [
        ("autoscale", 2, "resized decode from 1 to 2: holding: no prefill worker is ready; --min"),
        ("dry-run", 1, "would resize decode from 1 to 2: holding: no prefill worker is ready;"),
        ("manual", 1, ""),
    ],
)
def test_only_autoscale_acts_on_a_plan_and_a_dry_run_logs_it(redis, caplog, mode, size, line):
    policy = replace(POLICY, bounds=POLICY.bounds | {"decode": Bounds(2, 4, 1)})
    driver = Numbers()
    with caplog.at_level(logging.INFO, "kvrelay"):
        run(
            redis,
            lambda scaling_store: Controller("a", mode, policy, driver, scaling_store, None).tick(),
        )

    assert driver.set == {"prefill": 1, "decode": size}
    assert line in caplog.text if line else not caplog.text


def test_a_resize_that_keeps_failing_stays_a_problem_until_it_works(redis, caplog):
    class Forbidden(Numbers):
        allowed = False

        async def resize(self, changes):
            if not self.allowed:
                raise DriverError("forbidden")
            await super().resize(changes)

    async def scenario(scaling_store):
        bounds = POLICY.bounds | {"decode": Bounds(2, 4, 1)}
        policy, driver = replace(POLICY, bounds=bounds, interval_s=3600), Forbidden()
        controller = Controller("a", "autoscale", policy, driver, scaling_store, None)
        for _ in range(3):
            await controller.tick()
            assert controller.problem == "forbidden"
        assert caplog.text.count("forbidden") == 1
        driver.allowed = True
        await controller.tick()
        assert controller.problem is None and driver.set["decode"] == 2

    run(redis, scenario)


def test_a_dry_run_refuses_orders(redis):
    async def scenario(scaling_store):
        driver = Numbers()
        await scaling_store.submit(ResizeOrder("o", {"decode": 2}))
        await Controller("a", "dry-run", POLICY, driver, scaling_store, None).tick()
        assert driver.set["decode"] == 1 and "dry run" in (await scaling_store.read()).refusals["o"]

    run(redis, scenario)


def test_one_controller_acts_at_a_time_and_each_order_counts_once(redis):
    async def scenario(scaling_store):
        one, other = Numbers(), Numbers()
        first = Controller("a", "manual", POLICY, one, scaling_store, None)
        second = Controller("b", "manual", POLICY, other, scaling_store, None)
        await first.tick()
        await scaling_store.submit(ResizeOrder("o", {"decode": 2}))
        await scaling_store.retire("b")
        await second.tick()
        await first.tick()
        assert (one.set["decode"], other.set["decode"]) == (2, 1)

        await scaling_store.retire("a")
        await second.tick()
        assert (await scaling_store.read()).controller_id == "b" and other.set["decode"] == 1

    run(redis, scenario)


def test_the_controller_outlives_redis(redis):
    async def scenario(scaling_store):
        controller = Controller("a", "autoscale", POLICY, Numbers(), scaling_store, None)
        redis.stop()
        await controller.tick()
        assert "cannot use Redis" in controller.problem
        redis.start()
        await controller.tick()
        assert (
            controller.problem is None and (await scaling_store.read()).pools["decode"].desired == 1
        )

    run(redis, scenario)


def test_a_registered_worker_that_stops_answering_counts_as_silent():
    watcher, status = Watcher("a", None), heartbeats(0)[0]
    # The channel is not running, so nothing is sent.
    addresses = [status.info.peer.address]
    assert watcher.poll(addresses, 0) == ([], 0)
    assert watcher.on_message(status.info.peer, status)

    assert watcher.poll(addresses, FRESH_S) == ([status], 0)
    assert watcher.poll(addresses, FRESH_S + 1) == ([], 1)
    assert watcher.poll([], FRESH_S + 2) == ([], 0)
