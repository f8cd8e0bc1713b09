"""The device's sampler against the host's, draw for draw, on logits that are given to both."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from msgspec.structs import replace

from harness.gpu.rig import Checks, Rig
from harness.ops import GivenLogits
from kvrelay.kernels.triton import TritonBackend
from kvrelay.protocol.sampling import Sampling, Token
from kvrelay.scheduling.step import Chunk, ChunkResult, Draw


def checks(rig: Rig) -> Checks:
    yield (
        "every option, draw for draw",
        partial(check_options, rig, *rig.pick((128256, 8), (96, 1))),
    )


class BothSamplers:
    def __init__(self, rig: Rig, vocab_size: int, max_seqs: int) -> None:
        self._device = GivenLogits(vocab_size, TritonBackend(rig.device, torch.bfloat16), max_seqs)
        self._host = GivenLogits(vocab_size)

    def run(self, chunks: Sequence[Chunk], logits: np.ndarray) -> list[ChunkResult]:
        """The device's results, which must be the host's. The logits must be exact in bf16."""
        results = self._device.run(chunks, logits)
        for chunk, ours, theirs in zip(
            chunks, results, self._host.run(chunks, logits), strict=True
        ):
            pairs = zip(ours.scores + ours.drawn, theirs.scores + theirs.drawn, strict=True)
            same = ours.error == theirs.error and all(agree(*pair) for pair in pairs)
            assert same, (chunk.sampling, ours, theirs)
        return results

    def check(
        self, cases: Sequence[tuple[Sampling, Draw]], logits: np.ndarray
    ) -> list[ChunkResult]:
        """Draw each case from its row."""
        results = self.run([Chunk((0,), 0, (0,), own, (draw,)) for own, draw in cases], logits)
        assert all(result.drawn or result.error for result in results)
        return results


def agree(ours: Token, theirs: Token) -> bool:
    def numbers(token: Token) -> list[float]:
        logprob = 1.0 if token.logprob is None else token.logprob
        return [token.id, token.rank, logprob, *(number for pair in token.top for number in pair)]

    return len(ours.top) == len(theirs.top) and np.allclose(numbers(ours), numbers(theirs), 0, 1e-4)


def tied_logits(rows: int, vocab_size: int) -> tuple[np.ndarray, list[int]]:
    """Rows in which the same 40 scattered tokens hold the mass, with many ties; and those tokens.

    With no long tail, rounding is most unlikely to decide a draw.
    """
    random = np.random.default_rng(vocab_size)
    likely = [vocab_size - 1, *random.choice(vocab_size - 1, 39, replace=False).tolist()]
    logits = np.full((rows, vocab_size), -64, np.float32)
    logits[:, likely] = (2 * random.standard_normal((rows, 40))).round() / 2
    return logits, likely


def check_options(rig: Rig, vocab_size: int, seeds: int) -> None:
    _, likely = tied_logits(1, vocab_size)
    half = tuple(likely[:30])
    options = [
        {},
        {"temperature": 0, "logprobs": 5},
        {"temperature": 0.4, "logprobs": 0},
        {"top_k": 7},
        {"top_p": 0.6},
        {"min_p": 0.3},
        {"temperature": 1.7, "top_k": 20, "top_p": 0.9, "min_p": 0.2, "logprobs": 2},
        {"repetition_penalty": 3.0, "temperature": 0.3},
        {"presence_penalty": 1.5, "frequency_penalty": -0.9},
        {"logit_bias": ((likely[3], 2.5), (likely[0], -100.0), (5, 65.0))},
        {"min_tokens": 99, "stop_token_ids": half},
        {"allowed_token_ids": half[:9], "bad_words": ((half[0],), (half[16], half[17], half[1]))},
    ]
    draw = Draw(0, half[:20], (*half[15:], half[16], half[16], half[17]))
    cases = [
        (Sampling(max_tokens=99, seed=2**63 - 1 - seed, **option), replace(draw, choice=index))
        for seed in range(seeds)
        for index, option in enumerate(options)
    ]
    cases += [cases[4], cases[0]]
    logits, _ = tied_logits(len(cases), vocab_size)
    logits[-2, -1], logits[-1, 0] = np.nan, -np.inf
    samplers = BothSamplers(rig, vocab_size, max_seqs=8)
    samplers.check(cases, logits)
    ranking = Sampling(0, logprobs=1, score_prompt=True, rank_prompt=True)
    scored = (*likely[:2], likely[0] - 1)
    (result,) = samplers.run([Chunk((1, 2, 3), 0, (0,), ranking, scored=scored)], logits[:3])
    assert all(token.rank for token in result.scores)
