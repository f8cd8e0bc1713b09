"""How tokens are chosen, what is known about one, and when a choice ends."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Finish = Literal["stop", "length"]

MIN_LOGPROB = -9999.0
"""Stands in for minus infinity, which JSON cannot carry."""

# Below these only the likeliest token can be drawn, and fp32 arithmetic would overflow or vanish.
_MIN_TEMPERATURE, _MIN_TOP_P = 1e-5, 1e-7


class Sampling(Struct, frozen=True, omit_defaults=True):
    """With the tokens so far and the choice's index, this decides the next token."""

    max_tokens: Count
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    temperature: float = 1.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: Count = 0
    """0 keeps every token."""
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    """Like the presence penalty, it counts generated tokens only."""
    repetition_penalty: float = 1.0
    """Counts the prompt too."""
    logit_bias: tuple[tuple[Count, float], ...] = ()
    stop_token_ids: tuple[Count, ...] = ()
    """The frontend adds the model's EOS ids unless the request ignores them."""
    min_tokens: Count = 0
    """No stop token is drawn at a position below this."""
    logprobs: Count | None = None
    """How many of the likeliest tokens to report. With None, no logprob is computed at all."""
    score_prompt: bool = False
    """Report logprobs for the prompt's tokens as well."""
    grammar: str = ""
    """In llguidance's form. Each draw is limited to the tokens that it allows next."""
    allowed_token_ids: tuple[Count, ...] = ()
    """If there are any, no other token is drawn."""
    bad_words: tuple[Annotated[tuple[Count, ...], Meta(min_length=1)], ...] = ()
    """Runs of tokens that the answer never holds: no draw completes one."""
    rank_prompt: bool = False
    """With `score_prompt`, report the rank of each of the prompt's tokens too."""

    @property
    def greedy(self) -> bool:
        """Whether every draw is the likeliest token."""
        return self.temperature < _MIN_TEMPERATURE or self.top_p < _MIN_TOP_P or self.top_k == 1

    @property
    def reads_history(self) -> bool:
        """Whether a draw depends on which tokens came before it, and not only on how many."""
        penalties = self.presence_penalty or self.frequency_penalty
        return bool(penalties or self.follows_text or self.repetition_penalty != 1)

    @property
    def follows_text(self) -> bool:
        """Whether the host must know the last token to say which may come next."""
        return bool(self.grammar or self.bad_words)


CAPABILITY_FIELDS = ("grammar", "allowed_token_ids", "bad_words", "rank_prompt")
"""The fields of `Sampling` that not every worker honours. List each new field here: it becomes a
capability of the same name, which a room needs if the field is not at its default."""


class Token(Struct, frozen=True, array_like=True, gc=False):
    """A token, with logprobs of the model's own distribution: before penalties and temperature."""

    id: Count
    logprob: float | None = None
    top: tuple[tuple[Count, float], ...] = ()
    """(id, logprob), likeliest first."""
    rank: Count = 0
    """How many tokens are at least as likely, itself included. 0 unless it was asked for."""


def finish_reason(sampling: Sampling, token_id: int, position: int) -> Finish | None:
    """Say whether a choice ends with this token. Position 0 is the first generated token."""
    if token_id in sampling.stop_token_ids:
        return "stop"
    return "length" if position + 1 >= sampling.max_tokens else None
