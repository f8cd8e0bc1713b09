import pytest

from harness.checkpoints import VOCAB_SIZE, write_tiny_checkpoint
from tests.api.scripted import serve, wait_until
from tests.grammar.models import Model
from tests.responses.api import Api


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    """It reasons and calls tools."""
    base = write_tiny_checkpoint(tmp_path_factory.mktemp("base"), vocab_size=VOCAB_SIZE + 8)
    return Model(base, tmp_path_factory.mktemp("responses") / "model", "qwen")


@pytest.fixture(scope="package")
def running(model):
    with serve(model.served) as server:
        yield Api(server, model)


@pytest.fixture
def api(running):
    """After every test, each submit has had exactly one release."""
    cluster = running.cluster
    cluster.reset()
    yield running
    wait_until(lambda: len(cluster.released) >= len(cluster.submitted))
    assert sorted(cluster.released) == sorted(cluster.submitted)
