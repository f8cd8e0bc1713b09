"""A worker that is taken away must be able to stop, whatever it is doing with Redis."""

import asyncio

import pytest

from harness.redis_server import LocalRedis
from kvrelay.state.store import Store


@pytest.mark.cluster
def test_a_task_that_uses_redis_can_be_cancelled_at_any_point():
    async def scenario(url):
        store = await Store.connect(url)

        async def renew():
            for _ in range(100):
                await store.renew_worker("id", "address")

        for turns in range(40):
            task = asyncio.create_task(renew())
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled(), turns
        await store.close()

    with LocalRedis() as server:
        asyncio.run(scenario(server.url))
