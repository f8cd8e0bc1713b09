"""A checkpoint's logprobs as transformers computes them in fp32, to compare ours with.

Where a router scores two experts almost alike, rounding may choose either, and both are right. The
reference is then run again with the other choice, so that no position goes unchecked.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from kvrelay.protocol.sampling import Token

NEAR_TIE = 0.02
"""The most by which the last chosen expert's score may lead the next one's."""

Tie = tuple[int, int]
"""A position, and the number of a router."""


class Comparison(NamedTuple):
    worst_error: float
    other_experts: int
    """At how many near ties we chose the expert that transformers did not."""


class Reference:
    def __init__(self, folder: Path) -> None:
        self._model = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager"
        )
        routers = [each for each in self._model.modules() if type(each).__name__.endswith("Router")]
        for number, router in enumerate(routers):
            router.register_forward_hook(partial(self._route, number))
        self._ties: list[Tie] = []
        self._swapped: set[Tie] = set()

    def logprobs(self, tokens: Sequence[int]) -> np.ndarray:
        """[tokens, vocabulary]: row i is for the token that follows token i."""
        self._ties = []
        with torch.no_grad():
            logits = self._model(torch.tensor([tokens]), use_cache=False).logits
        return logits[0].log_softmax(-1).numpy()

    def compare(
        self, tokens: Sequence[int], errors_of: Callable[[np.ndarray], Any], tolerance: float
    ) -> Comparison:
        """`errors_of` gives our errors, from the reference's `logprobs`."""
        self._swapped = set()
        errors, tried = np.asarray(errors_of(self.logprobs(tokens))), set()
        while not errors.max() < tolerance and (untried := set(self._ties) - tried):
            tried.add(tie := min(untried))
            self._swapped.add(tie)
            other = np.asarray(errors_of(self.logprobs(tokens)))
            if np.square(other).sum() < np.square(errors).sum():
                errors = other
            else:
                self._swapped.remove(tie)
                self.logprobs(tokens)  # Which ties follow depends on this one.
        count, self._swapped = len(self._swapped), set()
        return Comparison(float(errors.max()), count)

    def compare_scores(
        self, tokens: Sequence[int], ours: Sequence[Token], tolerance: float
    ) -> Comparison:
        """`ours` are for the last of `tokens`, each with its most likely alternatives."""

        def errors_of(logprobs: np.ndarray) -> list[float]:
            return [
                abs(logprob - row[token_id])
                for token, row in zip(ours, logprobs[-1 - len(ours) : -1], strict=True)
                for token_id, logprob in ((token.id, token.logprob), *token.top)
            ]

        return self.compare(tokens, errors_of, tolerance)

    def _route(self, number: int, _module: Any, _inputs: Any, routing: Any) -> None:
        scores, _, choices = routing
        chosen = choices.shape[1]
        if chosen == scores.shape[1]:
            return
        best = scores.topk(chosen + 1)
        for position in (best.values[:, -2] - best.values[:, -1] < NEAR_TIE).nonzero()[:, 0]:
            self._ties.append(tie := (int(position), number))
            if tie in self._swapped:
                last, runner_up = best.indices[position, -2:]
                choices[position, choices[position] == last] = runner_up
