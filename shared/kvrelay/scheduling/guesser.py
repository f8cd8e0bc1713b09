"""One stream's sources of drafts, and how well each has done for it."""

from collections.abc import Sequence

from kvrelay.protocol.messages import Submit
from kvrelay.scheduling.lookup import Lookup

_FIRST_MODEL_CHANCE, _FIRST_FORCED_TOKENS = 0.7, 1.0
_MEMORY = 16
"""How many outcomes the estimates remember."""
_RELAXATION = 1 / 1024
"""A source that goes unused is slowly trusted again, since only using it can measure it."""


class Guesser:
    def __init__(self, submit: Submit) -> None:
        self.lookup = Lookup(submit.prompt, submit.prediction)
        self._known = len(submit.prompt)
        self.model_chance = _FIRST_MODEL_CHANCE
        """That a token of the draft model is accepted, if those before it are."""
        self._first_forced = _FIRST_FORCED_TOKENS if submit.sampling.grammar else 0.0
        self.forced_tokens = self._first_forced
        """How many a step gains from what the grammar forces."""

    def catch_up(self, tokens: Sequence[int]) -> None:
        """`tokens` are all of the stream's."""
        if len(tokens) > self._known:
            self.lookup.read(tokens[self._known :])
            self._known = len(tokens)
            self.model_chance += (_FIRST_MODEL_CHANCE - self.model_chance) * _RELAXATION
            self.forced_tokens += (self._first_forced - self.forced_tokens) * _RELAXATION

    def on_model_drafts(self, drafted: int, accepted: int) -> None:
        """Those after the first wrong one tell nothing."""
        for index in range(min(drafted, accepted + 1)):
            self.model_chance += ((index < accepted) - self.model_chance) / _MEMORY

    def on_forced_tokens(self, accepted: int) -> None:
        self.forced_tokens += (accepted - self.forced_tokens) / _MEMORY
