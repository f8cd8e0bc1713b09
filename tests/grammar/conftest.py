from functools import cache

import pytest

from harness.checkpoints import VOCAB_SIZE, write_tiny_checkpoint
from tests.grammar.families import FAMILIES
from tests.grammar.models import FLAVOURS, Model


@pytest.fixture(scope="package")
def build(tmp_path_factory):
    """Makes the tiny model with another template and other tokens."""
    base = write_tiny_checkpoint(
        tmp_path_factory.mktemp("base"), vocab_size=VOCAB_SIZE + 8, max_position_embeddings=8192
    )

    def make(name, parts=None, **settings):
        return Model(base, tmp_path_factory.mktemp(name) / "model", name, parts, **settings)

    return make


@pytest.fixture(scope="package")
def models(build):
    """The tiny model by flavour: each has its own template and way to spell markers."""
    return {name: build(name) for name in FLAVOURS}


@pytest.fixture(params=FLAVOURS)
def any_model(models, request):
    return models[request.param]


@pytest.fixture(scope="package")
def family_model(build):
    """Gives the tiny model in the chat format of one of FAMILIES."""
    return cache(lambda name: build(name, (FAMILIES[name].template, [], FAMILIES[name].tokens)))
