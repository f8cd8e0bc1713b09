"""Each kind of layer, through the scheduler: the same bits in any batch, and the same on Triton.

tests/models/test_accuracy.py compares the native kernels with transformers.
"""

import pytest

from harness.checkpoints import write_tiny_checkpoint
from harness.gpu.rig import serve
from kvrelay.protocol.sampling import Sampling
from kvrelay.runner.runner import Runner
from kvrelay.runtime.settings import EngineSettings
from tests.models.driving import random_tokens
from tests.support.families import UNLIKE_LLAMA, VARIANTS


@pytest.fixture(scope="module", params=UNLIKE_LLAMA)
def checkpoint(request, tmp_path_factory):
    family, config = VARIANTS[request.param]
    return write_tiny_checkpoint(tmp_path_factory.mktemp(family), family, **config)


def answers(checkpoint, requests, clients, **options):
    settings = EngineSettings(model=str(checkpoint), **({"kv_blocks": 400, "threads": 1} | options))
    return serve(Runner(settings), settings, requests, clients).answers


def test_the_same_bits_alone_in_a_batch_chunked_and_cached(checkpoint):
    text, sampling = random_tokens(150), Sampling(20, seed=3, logprobs=2)
    prompts = [text[:97], text, random_tokens(1, 1), random_tokens(17, 2), text]
    requests = [(prompt, sampling) for prompt in prompts]

    alone = [answers(checkpoint, [request], 1)[0] for request in requests]

    assert answers(checkpoint, requests, 5, threads=3) == alone
    assert answers(checkpoint, requests, 1, max_num_batched_tokens=13) == alone


def test_triton_generates_the_tokens_of_the_native_kernels(checkpoint):
    requests = [(random_tokens(23), Sampling(2, temperature=0, logprobs=0))]
    options = {"dtype": "float32", "max_num_seqs": 1, "kv_blocks": 24}
    (ours,) = answers(checkpoint, requests, 1, backend="triton", **options)
    (theirs,) = answers(checkpoint, requests, 1, **options)

    assert [token.id for token in ours] == [token.id for token in theirs]
    logprobs = [token.logprob for token in theirs]
    assert [token.logprob for token in ours] == pytest.approx(logprobs, abs=0.01)
