"""End-to-end tests: real processes, weights, NIXL, ZeroMQ and Redis.

The fixtures that hand out a shared cluster check, after each test, that every block has returned.
"""

import itertools

import pytest
import redis

from kvrelay.runtime.settings import DEFAULT_MODEL
from tests.cluster.requests import CONTEXT, NAN_TOKEN
from tests.support.checkpoints import write_tiny_checkpoint
from tests.support.cluster import Cluster
from tests.support.redis_server import any_redis


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return write_tiny_checkpoint(folder, nan_token=NAN_TOKEN, max_position_embeddings=CONTEXT)


@pytest.fixture(scope="session")
def empty_database():
    """Each call gives the URL of a Redis database with nothing in it."""
    numbers = itertools.cycle(range(1, 16))
    with any_redis() as address:

        def take(shared=False):
            url = f"{address}/{0 if shared else next(numbers)}"
            with redis.Redis.from_url(url) as client:
                client.flushdb()
            return url

        yield take


@pytest.fixture
def cluster(tmp_path, tiny_model, empty_database):
    """No process yet: the test starts the ones that it needs."""
    with Cluster(tmp_path, model=tiny_model, redis_url=empty_database()) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def _smol(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("smol")) as cluster:
        endpoint = cluster.up()
        endpoint.model = DEFAULT_MODEL
        yield endpoint


@pytest.fixture
def smol(_smol):
    """`kvrelay up` with no options."""
    yield _smol
    _smol.wait_until_idle()


@pytest.fixture(scope="session")
def _pools(tmp_path_factory, tiny_model, empty_database):
    url, folder = empty_database(shared=True), tmp_path_factory.mktemp("pools")
    # Between processes of one host UCX copies at once, which hides late writes. TCP does not.
    with Cluster(folder, model=tiny_model, redis_url=url, env={"UCX_TLS": "tcp"}) as cluster:
        endpoint = cluster.up(prefill=2, decode=2, served_model_name="tiny")
        endpoint.model, endpoint.redis_url = "tiny", url
        yield endpoint


@pytest.fixture
def pools(_pools):
    """The tiny model on two workers of each kind, over TCP. Dead ones are restarted."""
    _pools.wait_for_pools(prefill=2, decode=2)
    yield _pools
    _pools.wait_until_idle()
