"""The device's sampler gives what the host's does, from the same logits."""

import numpy as np
import pytest
import torch

from harness.gpu.rig import Rig
from harness.gpu.sampling import BothSamplers, check_options, tied_logits
from kvrelay.kernels.sampling import ALL_FORBIDDEN
from kvrelay.protocol.sampling import MIN_LOGPROB, Sampling
from kvrelay.runner.picks import ERRORS
from kvrelay.scheduling.step import Chunk, Draw

VOCAB = 60
DRAW = Draw(0, (1, 2), (3,))


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    return Rig(True, tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def model(rig):
    return BothSamplers(rig, VOCAB, max_seqs=4)


def test_triton_sampler_matches_the_host_over_a_vocabulary_of_several_tiles(rig):
    check_options(rig, 4200, seeds=1)


def test_triton_filters_keep_the_lower_ids_among_equals(model):
    logits = np.zeros((12, VOCAB), np.float32)
    logits[:, ::2] = -0.0
    for option, kept in (({"top_k": 3}, 3), ({"top_p": 2.5 / VOCAB}, 3)):
        cases = [(Sampling(1, seed, **option), DRAW) for seed in range(len(logits))]
        assert {result.drawn[0].id for result in model.check(cases, logits)} == set(range(kept))


def test_triton_sampler_matches_the_host_at_the_extremes(model):
    options = [
        {"temperature": 1e-6},
        {"temperature": 2e-5},
        {"temperature": 1e300},
        {"top_p": 0.0},
        {"top_p": 1e-300},
        {"top_k": 1},
        {"top_k": 2**31 - 1},
        {"min_p": 7.0},
        {"logprobs": VOCAB + 5},
        {"repetition_penalty": 1e-300},
        {"frequency_penalty": -1e300},
        {"logit_bias": ((7, 1e300), (8, 1e300), (7, -1.0))},
        {"top_k": 5, "min_tokens": 2, "stop_token_ids": tuple(range(2, VOCAB))},
        {"min_tokens": 1, "stop_token_ids": tuple(range(VOCAB))},
        {"min_tokens": 2, "stop_token_ids": tuple(range(VOCAB))},
    ]
    logits, _ = tied_logits(len(options), VOCAB)
    logits[8, 0] = -(2.0**100)
    results = model.check([(Sampling(9, 4, **option), DRAW) for option in options], logits)
    assert results[8].drawn[0].top[-1] == (0, MIN_LOGPROB)
    assert [result.error for result in results] == [None] * 14 + [ERRORS[ALL_FORBIDDEN]]


def test_triton_scores_ignore_the_sampling_and_share_a_row_with_draws(model):
    sampling = Sampling(9, 3, top_k=9, logit_bias=((4, 3.0),), logprobs=2)
    draws = tuple(Draw(choice, (1, 2, 3), ()) for choice in range(3))
    chunks = [
        Chunk((1, 2), 0, (0,), Sampling(0), scored=(9,)),
        Chunk((1,), 0, (0,), sampling),
        Chunk((1, 2, 3), 0, (1,), sampling, draws, scored=(2, 3, 4)),
    ]
    logits, _ = tied_logits(4, VOCAB)
    first, silent, last = model.run(chunks, logits)
    assert (len(first.scores), len(last.scores), first.drawn + silent.drawn) == (1, 3, ())
    own = torch.from_numpy(logits).log_softmax(-1).tolist()
    for row, token_id, token in zip(own, (9, 2, 3, 4), first.scores + last.scores, strict=True):
        assert (token.id, token.logprob) == (token_id, pytest.approx(row[token_id], abs=1e-4))
    assert [len(token.top) for token in first.scores + last.scores] == [0, 2, 2, 2]
    alone = model.check([(sampling, draw) for draw in draws], logits[[3, 3, 3]])
    assert last.drawn == tuple(result.drawn[0] for result in alone)
