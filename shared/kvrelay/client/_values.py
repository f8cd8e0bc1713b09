"""What the client sends and gets back."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, Unpack

from msgspec import Struct, field

KeepOutput = Literal["all", "all_but_last", "none"]
Prompt = str | Sequence[int]
"""Text, or token ids."""


class SessionOptions(TypedDict, total=False):
    """The fields of POST /v1/sessions."""

    model: str
    keep_output: KeepOutput
    keep_stop_token: bool
    retokenize: bool
    cache_salt: str


class Options(TypedDict, total=False):
    """The fields of a piece, as in /v1/completions."""

    max_tokens: int
    min_tokens: int
    seed: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: Mapping[int, float]
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    include_stop_str_in_output: bool
    ignore_eos: bool
    skip_special_tokens: bool
    add_special_tokens: bool
    logprobs: int
    echo: bool
    response_format: Mapping[str, Any]
    extra_body: Mapping[str, Any]
    """Any other fields, sent as they are."""


class Piece:
    """An item for `feed` with options of its own, which override those given to `feed`."""

    def __init__(self, prompt: Prompt, **options: Unpack[Options]) -> None:
        self.prompt = prompt
        self.options = options


class Usage(Struct, frozen=True):
    prompt_tokens: int
    """The whole context, with this piece."""
    completion_tokens: int
    cached_tokens: int


class Logprobs(Struct, frozen=True):
    tokens: tuple[str, ...]
    token_logprobs: tuple[float | None, ...]
    top_logprobs: tuple[dict[str, float] | None, ...]
    text_offset: tuple[int, ...]


class Completion(Struct, frozen=True):
    """The answer to a piece. The piece has been applied."""

    id: str
    """The request's id."""
    text: str
    finish_reason: str
    usage: Usage
    logprobs: Logprobs | None = None


class Chunk(Struct, frozen=True):
    """Part of a streamed answer. A piece's last chunk, and no other, has a `finish_reason`."""

    id: str
    """The request's id, which `abort` takes."""
    text: str
    finish_reason: str | None
    usage: Usage
    """So far."""
    logprobs: Logprobs | None = None


class Departure(Struct, frozen=True):
    """An attempt that was taken from its workers, in this state and for this reason."""

    attempt: int
    state: str
    reason: str | None
    prefill: str | None
    decode: str | None


class Subrequest(Struct, frozen=True):
    prompt_index: int
    room: str
    attempt: int
    state: str
    reason: str | None
    prefill: str | None
    decode: str | None
    left: tuple[Departure, ...] = ()
    stage_ms: dict[str, float] = field(default_factory=dict)


class RequestRecord(Struct, frozen=True):
    id: str
    state: str
    subrequests: tuple[Subrequest, ...]
