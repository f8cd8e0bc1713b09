"""What the sampling kernels are told about each pick of a step."""

import math
from collections.abc import Callable
from itertools import chain
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from kvrelay.engine.batching import Layout
from kvrelay.engine.device.edits import LIMIT
from kvrelay.engine.host_steps import reads_history
from kvrelay.engine.sampler import GREEDY_BELOW, uniform_at
from kvrelay.kernels.triton import sampling as kernels
from kvrelay.protocol.sampling import Sampling

Rules = NDArray[np.float64]

SHARPNESS, TOP_K, TOP_P, MIN_P, ALTERNATIVES, GIVEN, UNIFORM, WIDTH = (
    int(constant.value)
    for constant in (
        *(kernels.SHARPNESS, kernels.TOP_K, kernels.TOP_P, kernels.MIN_P),
        *(kernels.ALTERNATIVES, kernels.GIVEN, kernels.UNIFORM, kernels.RULE_WIDTH),
    )
)
EDITS = WIDTH - 1
"""For the host: above 0 if the pick needs `Edits`."""


def pack_rule(vocab_size: int, sampling: Sampling) -> bytes:
    """What all of a request's draws share. UNIFORM holds the seed, and EDITS a position."""
    rule = np.zeros(WIDTH)
    rule[[TOP_P, GIVEN]] = 1, -1
    if not (sampling.temperature < GREEDY_BELOW or sampling.top_p <= 0 or sampling.top_k == 1):
        rule[SHARPNESS] = 1 / min(sampling.temperature, LIMIT)
        rule[TOP_K] = sampling.top_k if sampling.top_k < vocab_size else 0
        rule[[TOP_P, MIN_P]] = sampling.top_p, min(sampling.min_p, 1)
    rule[ALTERNATIVES] = -1 if sampling.logprobs is None else min(sampling.logprobs, vocab_size)
    rule[EDITS] = (
        math.inf if sampling.logit_bias or reads_history(sampling) else sampling.min_tokens
    )
    rule.view(np.uint64)[UNIFORM] = sampling.seed
    return rule.tobytes()


def rules_of(layout: Layout, pack: Callable[[Sampling], bytes]) -> Rules:
    """[picks, WIDTH]."""
    packed = b"".join(map(pack, map(attrgetter("sampling"), layout.chunks)))
    rules: Rules = np.frombuffer(packed).reshape(-1, WIDTH).take(layout.owners, axis=0)
    draws = list(chain.from_iterable(map(attrgetter("draws"), layout.chunks)))
    drawing: slice | NDArray[np.bool_] = slice(None)
    if len(draws) < len(rules):
        drawing = layout.given < 0
        alternatives = rules[~drawing, ALTERNATIVES]
        rules[~drawing] = 0
        rules[~drawing, TOP_P] = 1
        rules[~drawing, ALTERNATIVES] = alternatives.clip(min=0)
        rules[:, GIVEN] = layout.given
    choices = np.fromiter(map(attrgetter("choice"), draws), np.uint64)
    positions = np.fromiter(map(len, map(attrgetter("generated"), draws)), np.uint64)
    rules[drawing, UNIFORM] = uniform_at(
        rules.view(np.uint64)[drawing, UNIFORM], choices, positions
    )
    rules[drawing, EDITS] -= positions
    return rules
