from pathlib import Path

import pytest

from harness.checkpoints import write_tiny_checkpoint


@pytest.fixture(scope="package")
def tiny_llama(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Shared, so not to be changed. Its heads have the size that takes attention's fast path."""
    return write_tiny_checkpoint(tmp_path_factory.mktemp("llama"), head_dim=64)
