import pytest

from harness.cluster import Cluster
from tests.cluster.conftest import empty_database, tiny_model  # noqa: F401
from tests.observability.scenes import ADMIN_KEY, API_KEY, DECODE_SEATS, MODEL, start_services


@pytest.fixture(scope="module")
def _live(tmp_path_factory, tiny_model, empty_database):  # noqa: F811
    url, folder = empty_database(), tmp_path_factory.mktemp("observed")
    with Cluster(folder, model=tiny_model, redis_url=url, env={"UCX_TLS": "tcp"}) as cluster:
        options = {"api_key": API_KEY, "admin_key": ADMIN_KEY, "served_model_name": MODEL}
        endpoint = start_services(cluster, ADMIN_KEY, options, {"max_num_seqs": DECODE_SEATS})
        endpoint.redis_url = url
        yield endpoint


@pytest.fixture
def live(_live):
    """A frontend with keys, and one worker of each kind over TCP: `live.prefill`, `live.decode`."""
    _live.wait_for_pools(prefill=1, decode=1)
    yield _live
    _live.wait_until_idle()
