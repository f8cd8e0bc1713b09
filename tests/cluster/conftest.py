"""End-to-end tests: real processes, weights, NIXL, ZeroMQ and Redis.

The fixtures that hand out a shared cluster check, after each test, that every block has returned.
"""

import contextlib
import itertools

import pytest
import redis

from harness.checkpoints import write_tiny_checkpoint
from harness.cluster import Cluster
from harness.redis_server import any_redis
from harness.requests import CONTEXT, NAN_TOKEN
from kvrelay.runtime.settings import DEFAULT_MODEL
from tests.support.groups import ENDS_ITS_GROUP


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


class _Shared(contextlib.ExitStack):
    """The clusters that the present group of tests has asked for."""

    def __init__(self, folders):
        super().__init__()
        self._folders, self._endpoints, self._tried = folders, {}, set()

    def get(self, name, start, **options):
        if name not in self._endpoints:
            assert name not in self._tried, f"the cluster {name} did not start for an earlier test"
            self._tried.add(name)
            self.callback(self._tried.remove, name)
            cluster = self.enter_context(Cluster(self._folders.mktemp(name), **options))
            self._endpoints[name] = start(cluster)
            self.callback(self._endpoints.pop, name)
        return self._endpoints[name]


@pytest.fixture(scope="session")
def _shared(tmp_path_factory, empty_database):
    """It asks for Redis so that Redis outlasts the clusters."""
    with _Shared(tmp_path_factory) as shared:
        yield shared


@pytest.fixture(autouse=True)
def _end_shared_clusters(request, _shared):
    yield
    if request.node.stash[ENDS_ITS_GROUP]:
        _shared.close()


@pytest.fixture
def smol(_shared):
    """`kvrelay up` with no options."""
    endpoint = _shared.get("smol", Cluster.up)
    endpoint.model = DEFAULT_MODEL
    yield endpoint
    endpoint.wait_until_idle()


@pytest.fixture
def pools(_shared, tiny_model, empty_database):
    """The tiny model on two workers of each kind, over TCP. Dead ones are restarted."""

    def start(cluster):
        url = empty_database(shared=True)
        endpoint = cluster.up(prefill=2, decode=2, served_model_name="tiny", redis_url=url)
        endpoint.model, endpoint.redis_url = "tiny", url
        return endpoint

    # Between processes of one host UCX copies at once, which hides late writes. TCP does not.
    endpoint = _shared.get("pools", start, model=tiny_model, env={"UCX_TLS": "tcp"})
    endpoint.wait_for_pools(prefill=2, decode=2)
    yield endpoint
    endpoint.wait_until_idle()
