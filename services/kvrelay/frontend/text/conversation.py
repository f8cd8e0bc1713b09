"""What a dialect parses a body into: a conversation, an output format and sampling options.

An error must name the field that the client sent. So a value that can be at fault carries a
`param`, which is that field's path in the dialect's own body.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import msgspec
from msgspec import Struct

from kvrelay.frontend.errors import invalid
from kvrelay.frontend.fields import Json, check_nesting
from kvrelay.frontend.limits import MAX_BRACKETS


class JsonOutput(Struct, frozen=True):
    schema: str | Json
    param: str
    lenient: bool = False
    """Whether a keyword that cannot be enforced is passed over instead of refused."""
    compact: bool = False
    """Whether whitespace between JSON's tokens is ruled out."""


class RegexOutput(Struct, frozen=True):
    pattern: str
    param: str


class OneOfOutput(Struct, frozen=True):
    texts: Sequence[str]
    param: str


class LarkOutput(Struct, frozen=True):
    source: str
    param: str


OutputFormat = JsonOutput | RegexOutput | OneOfOutput
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Call(Struct, frozen=True):
    """A tool call in the history."""

    id: str
    name: str
    arguments: Any

    @classmethod
    def parse(cls, call_id: str, name: str, arguments: str | Json, param: str) -> Self:
        # Parsing holds the GIL. Text with this many values is refused later, for its tokens.
        if isinstance(arguments, str) and sum(map(arguments.count, ",[{")) <= MAX_BRACKETS:
            # Templates want an object. But a model can write broken arguments, and an agent then
            # sends them back with its complaint, so those stay text. Unlike orjson, msgspec keeps
            # every digit of a long integer.
            with contextlib.suppress(msgspec.DecodeError, RecursionError):
                arguments = msgspec.json.decode(arguments)
            check_nesting(arguments, param)
        return cls(call_id, name, arguments)

    @classmethod
    def custom(cls, call_id: str, name: str, text: str) -> Self:
        return cls(call_id, name, {"input": text})


class Message(Struct, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    text: str
    name: str | None = None
    reasoning: str | None = None
    calls: Sequence[Call] = ()
    call_id: str | None = None
    """In a tool's message, the call whose result it is."""


class Tool(Struct, frozen=True, kw_only=True):
    name: str
    description: str
    schema: Json
    """Of its arguments. Empty if it takes none."""
    strict: bool
    name_param: str
    schema_param: str
    is_custom: bool = False
    grammar: RegexOutput | LarkOutput | None = None
    """What a custom tool's input must match."""

    @classmethod
    def custom(
        cls,
        *,
        name: str,
        description: str,
        grammar: RegexOutput | LarkOutput | None,
        name_param: str,
    ) -> Self:
        """A tool whose input is plain text. The model sees a function of one string."""
        about = "The tool's whole input, as plain text."
        if isinstance(grammar, LarkOutput):
            about += f" It must match this Lark grammar:\n{grammar.source}"
        elif grammar:
            about += f" It must match this regex: {grammar.pattern}"
        properties = {"input": {"type": "string", "description": about}}
        return cls(
            name=name,
            description=description,
            schema={"type": "object", "properties": properties, "required": ["input"]},
            strict=grammar is not None,
            name_param=name_param,
            schema_param=grammar.param if grammar else name_param,
            is_custom=True,
            grammar=grammar,
        )


class ToolChoice(Struct, frozen=True):
    mode: Literal["none", "auto", "required"] = "auto"
    only: Sequence[tuple[str, str]] | None = None
    """The name and param of each tool that may be called. None allows all."""
    parallel: bool | None = None
    """None leaves it to the chat format."""


class ToolUse(Struct, frozen=True):
    """A ToolChoice that has been checked against the tools, and allows a call."""

    offered: Sequence[Tool]
    """Those that the prompt describes: all, so that a change of tool_choice keeps its cache."""
    allowed: Sequence[Tool]
    required: bool
    parallel: bool
    param: str

    @property
    def needs_grammar(self) -> bool:
        strict = any(tool.strict for tool in self.offered)
        return self.required or strict or len(self.allowed) < len(self.offered)


class _Renamable(Struct, frozen=True, kw_only=True):
    params: Mapping[str, str] = {}
    """An attribute's name -> the dialect's name for it, where they differ."""

    def param(self, attribute: str) -> str:
        return self.params.get(attribute, attribute)


class Conversation(_Renamable, frozen=True, kw_only=True):
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = ToolChoice()
    output: OutputFormat | None = None
    ending: Literal["new_message", "continue_last", "closed"] = "new_message"
    """Whether the prompt opens the assistant's message, leaves the last one open, or neither."""
    reasoning_effort: Effort | None = None
    """For a chat template that takes this value. "none" also turns thinking off in others."""
    variables: Json = {}
    """For the chat template."""
    add_special_tokens: bool = False

    def tool_use(self, *, parallel_by_default: bool) -> ToolUse | None:
        """None if the answer can hold no call."""
        names: set[str] = set()
        for tool in self.tools:
            if tool.name in names:
                raise invalid(tool.name_param, "an earlier tool has the same name")
            names.add(tool.name)
        choice = self.tool_choice
        if choice.only is not None:
            for name, param in choice.only:
                if name not in names:
                    raise invalid(param, f"{name!r:.80} is not among the tools")
            names = {name for name, _ in choice.only}
        required = choice.mode == "required"
        if required and not names:
            problem = "it requires a call, but there is no tool to call"
            raise invalid(self.param("tool_choice"), problem)
        if choice.mode == "none" or not names:
            return None
        allowed = [tool for tool in self.tools if tool.name in names]
        parallel = parallel_by_default if choice.parallel is None else choice.parallel
        return ToolUse(self.tools, allowed, required, parallel, self.param("tools"))


class Completion(_Renamable, frozen=True, kw_only=True):
    """Prompts that are continued as they are, with no chat template."""

    prompts: Sequence[str | list[int]]
    output: OutputFormat | None = None
    echo: bool = False
    add_special_tokens: bool = True


class SamplingOptions(_Renamable, frozen=True, kw_only=True):
    """Each is within its range in `fields`. `prepare` makes the checks that need the model."""

    n: int = 1
    max_tokens: int | None = None
    default_max_tokens: int | None = None
    """Used without max_tokens, as far as it fits. None is the rest of the context."""
    min_tokens: int = 0
    seed: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = {}
    logprobs: int | None = None
    """How many of the likeliest tokens to report. With None, no logprob is reported."""
    prompt_logprobs: int | None = None
    """Likewise, for each of the prompt's tokens."""
    keep_tokens: bool = False
    """Whether updates have their tokens even without logprobs."""
    allowed_token_ids: Sequence[int] = ()
    bad_words: Sequence[str] = ()
    truncate_prompt_tokens: int | None = None
    """Keep only this many of a prompt's last tokens. -1 keeps as many as leave the answer room."""
    stops: Sequence[str] = ()
    keep_stop: bool = False
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    skip_special: bool = True
    cache_salt: str = ""
    priority: int = 0
    prediction: str = ""
    """Text that much of the answer may repeat. It changes only the speed."""
