"""The device's sampler against the host's, draw for draw, on logits that are given to both."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from harness.gpu.rig import TINY, Checks, Rig
from kvrelay.loading.loader import load_model
from kvrelay.protocol.sampling import Sampling, Token
from kvrelay.runner.runner import Runner
from kvrelay.runner.sampler import Distribution, SamplingError
from kvrelay.scheduling.step import Chunk, ChunkResult, Draw, Step


def checks(rig: Rig) -> Checks:
    yield (
        "every option, draw for draw",
        partial(check_options, rig, *rig.pick((128256, 8), (96, 1))),
    )


class Scripted:
    """A runner whose model computes nothing, and gives each pick the next of some logits."""

    def __init__(self, rig: Rig, vocab_size: int, **settings: object) -> None:
        self.vocab_size = vocab_size
        fields = {"kv_blocks": 2, "enforce_eager": True, "max_num_batched_tokens": 256} | settings
        engine = rig.settings(TINY | {"vocab_size": vocab_size}, **fields)
        loaded = load_model(engine)
        self._logits = loaded.backend.empty(2, vocab_size)
        loaded.decoder.compute = lambda inputs: loaded.decoder.states(
            len(inputs.tokens if inputs.wanted is None else inputs.wanted)
        )
        loaded.decoder.head = self._head
        self.runner = Runner(engine, loaded)

    def _head(self, states: Tensor, out: Tensor) -> None:
        out.copy_(self._logits[: len(out)])
        self._logits = self._logits[len(out) :]

    def run(self, chunks: Sequence[Chunk], logits: np.ndarray) -> list[ChunkResult]:
        self._logits = torch.from_numpy(logits).to(self._logits)
        return self.runner.run(Step(tuple(chunks)))

    def check(
        self, cases: Sequence[tuple[Sampling, Draw]], logits: np.ndarray
    ) -> list[ChunkResult]:
        """Draw each case from its row. The logits must be exact in bf16."""
        chunks = [Chunk((0,), 0, (0,), sampling, (draw,)) for sampling, draw in cases]
        results = self.run(chunks, logits)
        for (sampling, draw), row, result in zip(cases, logits, results, strict=True):
            try:
                expected = Distribution(row).draw(sampling, draw)
            except SamplingError as error:
                assert result.error == str(error), (sampling, result)
            else:
                assert result.drawn and agree(result.drawn[0], expected), (
                    sampling,
                    result,
                    expected,
                )
        return results


def agree(ours: Token, theirs: Token) -> bool:
    def numbers(token: Token) -> list[float]:
        logprob = 1.0 if token.logprob is None else token.logprob
        return [token.id, logprob, *(number for pair in token.top for number in pair)]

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
    Scripted(rig, vocab_size, max_num_seqs=8).check(cases, logits)
