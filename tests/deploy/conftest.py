import pytest

from harness.checkpoints import write_tiny_checkpoint


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return str(write_tiny_checkpoint(tmp_path_factory.mktemp("model")))
