import pytest

from harness.checkpoints import VOCAB_SIZE, write_tiny_checkpoint
from tests.grammar.models import FLAVOURS, Model


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    """The tiny model by flavour: each has its own template and way to spell markers."""
    base = write_tiny_checkpoint(tmp_path_factory.mktemp("base"), vocab_size=VOCAB_SIZE + 8)
    return {name: Model(base, tmp_path_factory.mktemp(name) / "model", name) for name in FLAVOURS}


@pytest.fixture(params=FLAVOURS)
def any_model(models, request):
    return models[request.param]
