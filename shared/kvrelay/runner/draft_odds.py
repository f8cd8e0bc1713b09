"""What a draft model's next token is likely to gain, and what it costs. Both are measured."""

from collections import deque
from statistics import fmean, median
from typing import NamedTuple

_GRADES = 10
_PRIOR_DRAFTS = 12
_KIND_MEMORY_DRAFTS, _MEMORY_DRAFTS = 128, 32
"""The rate of all drafts forgets soon: while it is low, few are drawn that could correct it."""
_SAMPLES = 32
_PRIOR_PASS_TOKENS = 0.1


class Kind(NamedTuple):
    """Drafts of one kind are taken to be equally likely."""

    greedy: bool
    looked_up: bool
    """Whether the lookup drafter had the same guess."""
    grade: int
    """Of the probability that the draft model gave its token."""

    @classmethod
    def of(cls, probability: float, *, greedy: bool, looked_up: bool) -> "Kind":
        return cls(greedy, looked_up, min(int(probability * _GRADES), _GRADES - 1))


class _Rate:
    """Starts from a guess, and follows the recent outcomes."""

    def __init__(self, guess: float, memory: int) -> None:
        self.value, self._weight, self._memory = guess, _PRIOR_DRAFTS, memory

    def add(self, outcome: bool) -> None:
        self._weight = min(self._weight + 1, self._memory)
        self.value += (outcome - self.value) / self._weight


class Odds:
    """The chance that a draft is accepted, if those before it are."""

    def __init__(self) -> None:
        self._by_kind = {
            Kind(greedy, looked_up, grade): _Rate(
                _prior(greedy, (grade + 0.5) / _GRADES), _KIND_MEMORY_DRAFTS
            )
            for greedy in (False, True)
            for looked_up in (False, True)
            for grade in range(_GRADES)
        }
        self._by_greedy = {
            greedy: _Rate(_prior(greedy, 0.7), _MEMORY_DRAFTS) for greedy in (False, True)
        }

    def of(self, kind: Kind) -> float:
        return self._by_kind[kind].value

    def of_next(self, greedy: bool) -> float:
        """Of a draft that has yet to be drawn."""
        return self._by_greedy[greedy].value

    def learn(self, kind: Kind, accepted: bool) -> None:
        self._by_kind[kind].add(accepted)
        self._by_greedy[kind.greedy].add(accepted)


def _prior(greedy: bool, probability: float) -> float:
    """The greedy line fits SmolLM2-135M drafting for the 1.7B. A sampled draft agrees less."""
    return 0.1 + 0.9 * probability if greedy else 0.1 + 0.7 * probability


class Pace:
    """Medians, since a step may also hold a prompt or lose its cores."""

    def __init__(self) -> None:
        self.passes_s: deque[float] = deque(maxlen=_SAMPLES)
        """Of the draft model, for one more token."""
        self._steps_s: deque[float] = deque(maxlen=_SAMPLES)
        self._step_tokens: deque[int] = deque(maxlen=_SAMPLES)

    def add_step(self, duration_s: float, tokens: int) -> None:
        """From the start of one step's drafting to that of the next."""
        self._steps_s.append(duration_s)
        self._step_tokens.append(tokens)

    def pass_tokens(self) -> float:
        """How many tokens the worker produces in the time of one pass."""
        if not (self.passes_s and self._steps_s and (step_s := median(self._steps_s))):
            return _PRIOR_PASS_TOKENS
        return median(self.passes_s) / step_s * fmean(self._step_tokens)
