"""A request's `allowed_token_ids` and `bad_words`, in a form that is quick to ask at each draw.

As with a grammar, the answer is a function of the tokens so far, and so the same on any worker.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from kvrelay.protocol.sampling import Sampling


@dataclass(slots=True)
class _Ending:
    """A run of tokens that the answer may end with: a node of a trie that is read backwards."""

    completing: list[int] = field(default_factory=list)
    """The tokens that make a bad word of it."""
    longer: dict[int, "_Ending"] = field(default_factory=dict)
    """By the token that comes before it."""


class Restrictions:
    def __init__(self, sampling: Sampling, vocab_size: int) -> None:
        """Raises IndexError for an allowed token that is outside the vocabulary."""
        self._sampling = sampling
        """Held so that its identity, by which this is cached, is not reused."""
        self.allowed: NDArray[np.bool_] | None = None
        """[vocab_size]. Draws share it, so it is only read."""
        if sampling.allowed_token_ids:
            self.allowed = np.zeros(vocab_size, np.bool_)
            self.allowed[list(sampling.allowed_token_ids)] = True
        self._empty = _Ending()
        for *start, last in sampling.bad_words:
            ending = self._empty
            for token in reversed(start):
                ending = ending.longer.setdefault(token, _Ending())
            ending.completing.append(last)

    def forbidden(self, generated: Sequence[int]) -> list[int]:
        """The tokens that would complete a bad word."""
        ending, found = self._empty, list(self._empty.completing)
        for token in reversed(generated):
            if token not in ending.longer:
                break
            ending = ending.longer[token]
            found += ending.completing
        return found
