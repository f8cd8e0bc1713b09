"""Connecting to Redis, with URLs as people type them."""

import asyncio

import pytest
from redis.asyncio import Redis

from harness.cluster import frozen
from harness.redis_server import LocalRedis
from kvrelay.runtime.errors import StartupError
from kvrelay.state.store import Store


@pytest.fixture(scope="module")
def redis():
    with LocalRedis("--requirepass", "s3@cr/et") as redis:
        yield redis


async def connect(url):
    await (await Store.connect(url)).close()


@pytest.mark.parametrize(
    "url",
    [
        "redis://:s3%40cr%2Fet@{}/0",
        "redis://default:s3@cr%2Fet@{}",
        "redis://{}?password=s3@cr/et",
    ],
)
def test_a_password_is_taken_in_each_of_its_forms(redis, url):
    asyncio.run(connect(url.format(f"{redis.host}:{redis.port}")))


@pytest.mark.parametrize("mark", "/?#")
def test_a_password_with_a_bare_delimiter_is_refused_and_not_shown(redis, mark):
    # Read by the rules, this URL is a valid one whose port is the start of the password.
    url = f"redis://:{redis.port}{mark}rest@{redis.host}:{redis.port}/0"

    with pytest.raises(StartupError, match="percent-encoded") as refusal:
        asyncio.run(connect(url))

    assert str(redis.port) not in str(refusal.value)


def test_one_stall_of_redis_does_not_end_a_start(redis, monkeypatch):
    async def stalled_once(client):
        monkeypatch.undo()
        with frozen([redis.process.pid]):
            await client.ping()

    monkeypatch.setattr(Redis, "ping", stalled_once)
    asyncio.run(connect(f"redis://{redis.host}:{redis.port}?password=s3@cr/et"))

    assert Redis.ping is not stalled_once
