"""What the sampling kernels are told about each pick of a step."""

import math

import numpy as np
from numpy.typing import NDArray

from kvrelay.kernels.triton import sampling as kernels
from kvrelay.protocol.sampling import Sampling
from kvrelay.runner.batch import Layout, indices
from kvrelay.runner.device.edits import LIMIT
from kvrelay.runner.sampler import GREEDY_BELOW

Rules = NDArray[np.float64]

SHARPNESS, TOP_K, TOP_P, MIN_P, ALTERNATIVES, GIVEN, SEED, CHOICE, POSITION, WIDTH = (
    int(constant.value)
    for constant in (
        *(kernels.SHARPNESS, kernels.TOP_K, kernels.TOP_P, kernels.MIN_P, kernels.ALTERNATIVES),
        *(kernels.GIVEN, kernels.SEED, kernels.CHOICE, kernels.POSITION, kernels.RULE_WIDTH),
    )
)
EDITS_UNTIL = WIDTH - 1
"""For the host: a draw at a position below this needs `Edits`."""


class Rulebook:
    def __init__(self, vocab_size: int, max_seqs: int) -> None:
        self._vocab_size = vocab_size
        self._most = 2 * max_seqs
        # By a `Sampling`'s identity, which is far quicker than its hash.
        # Holding the `Sampling` keeps its id from being reused.
        self._packed: dict[int, bytes] = {}
        self._held: list[Sampling] = []

    def rules(self, layout: Layout) -> Rules:
        """[picks, WIDTH]."""
        if len(self._held) > self._most:
            self._packed, self._held = {}, []
        chunks, find = layout.chunks, self._packed.get
        packed = b"".join([find(id(c.sampling)) or self._pack(c.sampling) for c in chunks])
        rules: Rules = np.frombuffer(packed).reshape(-1, WIDTH).take(layout.owners, axis=0)
        draws = [draw for chunk in chunks for draw in chunk.draws]
        drawing: slice | NDArray[np.bool_] = slice(None)
        if len(draws) < len(rules):
            drawing = layout.given < 0
            alternatives = rules[~drawing, ALTERNATIVES]
            rules[~drawing] = 0
            rules[~drawing, TOP_P] = 1
            rules[~drawing, ALTERNATIVES] = alternatives.clip(min=0)
            rules[:, GIVEN] = layout.given
        rules[drawing, CHOICE] = indices([draw.choice for draw in draws])
        rules[drawing, POSITION] = indices([draw.position for draw in draws])
        return rules

    def _pack(self, sampling: Sampling) -> bytes:
        """What all of a request's draws share."""
        rule, vocab_size, logprobs = np.zeros(WIDTH), self._vocab_size, sampling.logprobs
        rule[TOP_P], rule[GIVEN] = 1, -1
        if not (sampling.temperature < GREEDY_BELOW or sampling.top_p <= 0 or sampling.top_k == 1):
            rule[SHARPNESS] = 1 / min(sampling.temperature, LIMIT)
            rule[TOP_K] = sampling.top_k if sampling.top_k < vocab_size else 0
            rule[TOP_P], rule[MIN_P] = sampling.top_p, min(sampling.min_p, 1)
        rule[ALTERNATIVES] = -1 if logprobs is None else min(logprobs, vocab_size)
        always = sampling.logit_bias or sampling.reads_history
        rule[EDITS_UNTIL] = math.inf if always else sampling.min_tokens
        rule.view(np.uint64)[SEED] = sampling.seed
        self._held.append(sampling)
        packed = self._packed[id(sampling)] = rule.tobytes()
        return packed
