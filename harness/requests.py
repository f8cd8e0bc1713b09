"""Requests for the tiny model."""

import os
import random
from collections import Counter

from harness.checkpoints import VOCAB_SIZE

CONTEXT = 32768
NAN_TOKEN = VOCAB_SIZE - 1
"""A prompt that holds it fails. `ANY` keeps answers from drawing it."""

ANY = {"ignore_eos": True, "logit_bias": {str(NAN_TOKEN): -100}}
ENDLESS = ANY | {"max_tokens": 30000}
"""Runs for far longer than any test waits before it acts."""
SAMPLED = ANY | {
    "seed": 7,
    "temperature": 0.9,
    "top_p": 0.95,
    "presence_penalty": 0.3,
    "frequency_penalty": 0.01,
    "repetition_penalty": 1.1,
    "logprobs": 1,
}
_prompts_made = Counter()


def prompt(length, seed=None):
    """Token ids. With no seed they are new, so no cache has them, yet the same in every run."""
    if seed is None:
        test = os.environ.get("PYTEST_CURRENT_TEST")
        _prompts_made[test] += 1
        seed = f"{test} {_prompts_made[test]}"
    generator = random.Random(seed)
    return [generator.randrange(3, NAN_TOKEN) for _ in range(length)]
