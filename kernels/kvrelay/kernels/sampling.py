"""The sampling op: from a step's last states to its tokens.

A *pick* is one token to draw, or to score, from one row's logits. Its result depends on that row,
its rule and its edits, and on nothing else in the step. Wherever tokens tie, the lower id wins.

A step may be launched before the host has seen the tokens of the step before. A negative token id
~i is then a *stand-in* for the token of that step's pick i.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from kvrelay.kernels.changes import Changes
from kvrelay.kernels.ops import Indices

# A pick's rule is a row of float64, which holds token ids and counts exactly. Its columns are:
SHARPNESS = 0
"""1 / temperature, or 0 for the likeliest token."""
TOP_K = 1
"""0 keeps every token."""
TOP_P = 2
MIN_P = 3
ALTERNATIVES = 4
"""How many of the likeliest tokens to report. With -1, not even the token's own logprob is."""
GIVEN = 5
"""A token to score in place of a draw, or -1."""
SEED = 6
"""The bits of a uint64. With the next two, it is the draw's only randomness."""
CHOICE = 7
POSITION = 8
EDITS_UNTIL = 9
"""For the runner alone: a draw at a position below this has `Edits`."""
RULE_WIDTH = 10

# What a pick gives in place of a token.
NOT_FINITE = -1
ALL_FORBIDDEN = -2

LIMIT = 1e30
"""Keeps extreme penalties and temperatures within fp32."""
MIN_EXPONENT = -80.0
"""A token this far below the likeliest is never drawn: its weight would be subnormal, and slow."""
HOST_LOGITS, DEVICE_LOGITS = 1 << 23, 1 << 26
"""The most logits that a sampler holds. A step with more is sampled in groups."""
LEAST_DEVICE_PICKS = 64
"""A device's group has room for this many, so that a few streams' drafts read the head once."""
TERMS_WIDTH = 6

Head = Callable[[Any, Any], None]
"""Writes the logits of some states into a backend's array."""


@dataclass(slots=True)
class Edits:
    """What one draw does to its logits first, in this order. None skips a stage."""

    repeated: Indices | None = None
    """Tokens whose logits `repetition_penalty` moves down, once each. May have a stand-in."""
    repetition_penalty: float = 1.0
    counted: Indices | None = None
    """Tokens that lose `presence_penalty` once, and `frequency_penalty` each time. Likewise."""
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    biased: Indices | None = None
    """Each token at most once."""
    biases: Sequence[float] = ()
    forbidden: Indices | None = None
    allowed: NDArray[np.bool_] | None = None
    """[vocab_size]."""


@dataclass(frozen=True, slots=True)
class Penalties:
    """In place of the first two stages of `Edits`, for a sampler that keeps the histories."""

    terms: NDArray[np.float64]
    """[picks, TERMS_WIDTH]: where in the histories the prompt starts, the answer starts and the
    answer ends; then the repetition, frequency and presence penalties. All zeros is none."""
    changes: Changes
    """To the histories. The values may be stand-ins."""


@dataclass(frozen=True, slots=True)
class Picks:
    rows: Indices
    """[picks]: which state. They ascend, and every state has at least one."""
    rules: NDArray[np.float64]
    """[picks, RULE_WIDTH]."""
    edits: Mapping[int, Edits]
    """By pick."""
    report_width: int
    """Room for the longest report and a rank, or 0 if no pick has logprobs."""
    ranked: Sequence[int] = ()
    """The picks whose report has, in its last column, how many logits reach their token's."""
    penalties: Penalties | None = None


@dataclass(frozen=True, slots=True)
class Picked:
    tokens: Any
    """[picks], in the backend's memory, for the next step's stand-ins."""
    wait: Callable[[], Sequence[NDArray[Any]]]
    """Waits, on any thread, for all that was launched before. Gives the tokens on the host and, if
    any pick has logprobs, the reports. A pick's report is its token's logprob, and then (id,
    logprob) for each alternative. These are the model's own: before edits and temperature."""


class Sampler(Protocol):
    def sample(self, states: Any, head: Head, picks: Picks, drawn_before: Any) -> Picked:
        """There is at least one pick. `drawn_before` is the `tokens` of the step before."""

    def hold(self, tokens: Indices) -> Picked:
        """Give tokens that the host knows the form of a step's."""


def fill_in(ids: Indices, drawn_before: Indices) -> Indices:
    """Replace the stand-ins, on the host. One for a pick that failed becomes token 0."""
    filled = ids.copy()
    stand_ins = (ids < 0).nonzero()[0]
    filled[stand_ins] = np.maximum(drawn_before[~ids[stand_ins]], 0)
    return filled
