"""A request and the events of its answer, in no API's terms.

A Generation is a plain value, with its seeds already drawn, and its events depend only on it and
on the tokens. So any frontend of the same model can run it and get the same events.

A choice's events come in the order in which the model wrote them, and no text in them is empty:

    (Reasoning | Text | CallStart CallArguments* CallEnd?)* End

A call has no CallEnd only if the answer was cut inside it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

from msgspec import Struct, structs

from kvrelay.frontend.dispatch.prompt import Prompt
from kvrelay.protocol.sampling import Token


class Echo(Struct, frozen=True):
    """A prompt's text, to be sent back ahead of each of its answers."""

    text: str
    offsets: tuple[int, ...]
    """Where in `text` each of the prompt's tokens starts."""


class ExpectedCalls(Struct, frozen=True):
    schemas: dict[str, dict[str, Any]]
    """The name of each tool that may be called -> the JSON Schema of its arguments."""
    required: bool
    parallel: bool
    free_text: bool
    """Whether the answer may also hold text that no output format binds."""
    bound: bool = False
    """Whether a grammar binds the calls."""
    custom: tuple[str, ...] = ()
    """The names of the custom tools among them."""


class Markup(Struct, frozen=True):
    """How to find reasoning and tool calls in an answer's text."""

    formats: tuple[tuple[str, str], ...]
    """Each chat format's name and the state that the prompt leaves it in, in reading order."""
    calls: ExpectedCalls | None


class Generation(Struct, frozen=True, kw_only=True):
    """Prompts that are tokenized and safe for a worker, and how to read their answers."""

    prompts: tuple[Prompt, ...]
    """They differ only in their tokens, seed and max_tokens."""
    echoes: tuple[Echo, ...]
    """One for each prompt, or none."""
    max_tokens_is_default: bool
    stops: tuple[str, ...]
    """Sorted, and without the empty string."""
    keep_stop: bool
    skip_special: bool
    markup: Markup | None
    """None if the whole answer is Text."""
    keep_tokens: bool = False
    """Whether updates have their tokens even without logprobs."""
    new_turn: bool = False
    """Whether an answer is a text of its own, and does not continue its prompt's."""
    special_stop_ids: tuple[int, ...] = ()
    """The special tokens that `stops` spell."""

    @property
    def n(self) -> int:
        """How many choices each prompt has."""
        return self.prompts[0].n

    @property
    def logprobs(self) -> bool:
        return self.prompts[0].sampling.logprobs is not None

    def of_tenant(self, name: str) -> Self:
        return structs.replace(self, prompts=tuple(replace(p, tenant=name) for p in self.prompts))

    def fitted(self, max_tokens_that_fit: Callable[[int], int | None]) -> Self:
        """Lower a default max_tokens to what the workers' KV pools can hold."""
        if not self.max_tokens_is_default:
            return self
        prompts = []
        for prompt in self.prompts:
            sampling, fits = prompt.sampling, max_tokens_that_fit(len(prompt.tokens))
            if fits is not None:
                # If not even the least that makes sense fits, the cluster refuses it and says why.
                most = max(fits, sampling.min_tokens, 1)
                sampling = structs.replace(sampling, max_tokens=min(sampling.max_tokens, most))
            prompts.append(replace(prompt, sampling=sampling))
        return structs.replace(self, prompts=tuple(prompts))


class Text(Struct, frozen=True, gc=False):
    text: str


class Reasoning(Struct, frozen=True, gc=False):
    text: str


class CallStart(Struct, frozen=True, gc=False):
    index: int
    """Counts a choice's calls from 0. A call's id is for the dialect to make."""
    name: str


class CallArguments(Struct, frozen=True, gc=False):
    index: int
    text: str
    """The next part of the arguments as JSON, whatever syntax the model wrote them in.

    For a custom tool it is the next part of the input, as plain text.
    """


class CallEnd(Struct, frozen=True, gc=False):
    index: int


class End(Struct, frozen=True, gc=False):
    reason: Literal["stop", "length", "calls"]
    """With "calls", the model waits for the results of the calls that it has made."""
    stop_string: str | None = None
    """The one that cut the text, if any did."""


Event = Text | Reasoning | CallStart | CallArguments | CallEnd | End


class Update(Struct, frozen=True, gc=False):
    """What one token, or an echoed prompt, adds to a choice."""

    choice: int
    """Counts through all prompts: prompt_index * n + the choice's index within its prompt."""
    events: Sequence[Event]
    """Empty while text is held back, such as half a character or the start of a marker."""
    generated: int
    """How many tokens the choice has generated, with this one."""
    tokens: Sequence[Token] = ()
    """Empty unless logprobs or `keep_tokens` were asked for."""
    offsets: Sequence[int] = ()
    """Where each of `tokens` starts in the choice's whole text."""
    scores: Sequence[Token] = ()
    """With `rank_prompt`, a choice's first update has the prompt's tokens, less the first."""

    @property
    def is_last(self) -> bool:
        return bool(self.events) and isinstance(self.events[-1], End)


class Usage(Struct):
    """Counts of tokens so far. They may be ahead of the updates that have been encoded."""

    prompt_tokens: list[int]
    cached_tokens: list[int]
    """Both by prompt. A prompt's cached count is known before its first update."""
    generated_tokens: list[int]
    """By choice."""
    accepted_drafts: int = 0
    rejected_drafts: int = 0
    """Both of all choices. They depend on the workers' load, so no event may depend on them."""
