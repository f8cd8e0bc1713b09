"""How a model marks reasoning and tool calls in its text, and which of them an answer may hold."""

from dataclasses import dataclass
from typing import Literal

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True, slots=True)
class CallFormat:
    """A call is `{"name": ..., "<arguments_key>": {...}}`."""

    arguments_key: str
    opener: str
    closer: str
    tagged: bool
    """Whether every call has the opener, and so can follow text. If not, calls start an answer."""


HERMES = CallFormat("arguments", "<tool_call>", "</tool_call>", tagged=True)
LLAMA = CallFormat("parameters", "<|python_tag|>", ";", tagged=False)

PAIRED_MARKERS = (THINK, END_THINK, HERMES.opener, HERMES.closer)
MARKERS = (*PAIRED_MARKERS, LLAMA.opener)
"""Each is one added token in some tokenizers, and plain text in others."""

Thought = Literal["possible", "open"]
"""The model may start to reason, or the prompt has already started it."""


@dataclass(frozen=True, slots=True)
class Calls:
    format: CallFormat
    names: frozenset[str]
    required: bool
    parallel: bool
    after_text: bool


@dataclass(frozen=True, slots=True)
class Markup:
    thought: Thought | None
    calls: Calls | None
