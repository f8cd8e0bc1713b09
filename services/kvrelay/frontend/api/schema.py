"""The fields of each request body: their types, ranges and defaults.

Null means the default. An unknown field is ignored, but a known one that this server cannot
honour is refused. Checks that involve the model or several fields are in `job`.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec
from msgspec import Meta, Struct

from kvrelay.frontend.api import limits
from kvrelay.frontend.api.responses import invalid, unsupported

_Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
_Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
_Fraction = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Bias = Annotated[float, Meta(ge=-100, le=100)]
_TopCount = Annotated[int, Meta(ge=0, le=limits.MAX_TOP_LOGPROBS)]
_Stop = Annotated[str, Meta(max_length=limits.MAX_STOP_CHARS)]
_Schema = str | dict[str, Any]
_Regex = Annotated[str, Meta(min_length=1, max_length=limits.MAX_GRAMMAR_BYTES)]
_Choices = Annotated[list[str], Meta(min_length=1, max_length=limits.MAX_GRAMMAR_BYTES // 8)]

_Refused = Mapping[str, tuple[object, ...]]
"""A field that is not supported -> the values of it that ask for nothing, and so are accepted."""

_OTHER_GRAMMARS: _Refused = dict.fromkeys(
    ["ebnf", "grammar", "guided_grammar", "guided_whitespace_pattern", "structural_tag"], ()
)
_OTHER_SERVERS: _Refused = {
    "allowed_token_ids": (),
    "bad_words": ([],),
    "custom_logit_processor": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "lora_path": (),
    "no_stop_trim": (False,),
    "priority": (0,),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "session_params": (),
    "stop_regex": ([],),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
}
_CONVERSATION: _Refused = {
    "chat_template": (),
    "documents": ([],),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "reasoning_effort": ("none",),
}

GRAMMAR_FIELDS = (
    *("response_format", "structured_outputs", "json_schema", "regex", "tools"),
    *("guided_json", "guided_regex", "guided_choice"),
)
"""A request with none of these needs no grammar."""


class Body(Struct, kw_only=True):
    refused: ClassVar[_Refused] = {}

    model: str | None = None

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        # JSON has one kind of number, so 40.0 is an integer. orjson also reads one of more than
        # 64 bits as a float.
        given = {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in fields.items()
            if value is not None
        }
        for name, harmless in cls.refused.items():
            if name in given and given[name] not in harmless:
                raise unsupported(name)
        try:
            return msgspec.convert(given, cls)
        except msgspec.ValidationError as error:
            raise invalid(*_locate(str(error))) from None


def _locate(report: str) -> tuple[str, str]:
    """Split msgspec's "<problem> - at `$.<path>`" into the field and the problem."""
    problem, _, path = report.rpartition(" - at `$.") if report.endswith("`") else ("", "", "")
    if not problem:
        problem, path = report, ""
    path = path.removesuffix("`").removesuffix("[...]")
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
        return f"{path}.{missing[1]}".lstrip("."), "this field is required"
    if item := re.fullmatch(r"(.+?)((?:\[\d+\])+)", path):
        return item[1], f"{problem:.200} at {item[2]}"
    return path, problem[:200]


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


class JsonSchema(Struct):
    schema: dict[str, Any]
    strict: bool | None = None


class ResponseFormat(Struct):
    type: str
    json_schema: JsonSchema | None = None
    schema: dict[str, Any] | None = None
    """llama.cpp's clients put a schema here, with the type json_object."""


class StructuredOutputs(Struct):
    json: _Schema | None = None
    json_object: bool | None = None
    regex: _Regex | None = None
    choice: _Choices | None = None
    disable_any_whitespace: bool | None = None
    grammar: Any = None
    structural_tag: Any = None
    whitespace_pattern: Any = None


class GenerationBody(Body, kw_only=True):
    """What completions and chat have in common."""

    n: Annotated[int, Meta(ge=1, le=limits.MAX_N)] = 1
    best_of: int | None = None
    seed: int | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: _Fraction = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=2**63 - 1)] = 0
    min_p: _Fraction = 0.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.001, le=1000)] = 1.0
    logit_bias: Annotated[dict[str, _Bias], Meta(max_length=limits.MAX_LOGIT_BIASES)] = {}
    min_tokens: _Count = 0
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=limits.MAX_STOP_STRINGS)] = []
    stop_token_ids: Annotated[list[int], Meta(max_length=limits.MAX_STOP_TOKENS)] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    cache_salt: Annotated[str, Meta(max_length=limits.MAX_CACHE_SALT_CHARS)] = ""
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: _Schema | None = None
    guided_regex: _Regex | None = None
    guided_choice: _Choices | None = None
    json_schema: _Schema | None = None
    regex: _Regex | None = None


class CompletionBody(GenerationBody, kw_only=True):
    refused: ClassVar[_Refused] = {
        **_OTHER_GRAMMARS,
        **_OTHER_SERVERS,
        "prompt_embeds": (),
        "suffix": ("",),
    }

    prompt: str | list[str | int | list[int]]
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    logprobs: _TopCount | None = None
    echo: bool = False
    add_special_tokens: bool = True


class ContentPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class Function(Struct):
    """A tool's definition, or just its name. In a past call, its name and arguments."""

    name: Annotated[str, Meta(min_length=1, max_length=limits.MAX_TOOL_NAME_CHARS)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    arguments: str | dict[str, Any] | None = None


class Tool(Struct):
    """With an id, a past call."""

    type: str | None = None
    function: Function | None = None
    id: str | None = None


_Tools = Annotated[list[Tool], Meta(max_length=limits.MAX_TOOLS)]


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: _Tools


class ToolChoice(Struct):
    type: str | None = None
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    tool_call_id: str | None = None
    tool_calls: _Tools | None = None
    function_call: Any = None
    audio: Any = None


_Messages = Annotated[list[Message], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]


class Conversation(Body, kw_only=True):
    """The fields that the chat template reads. Chat and /tokenize both take them."""

    refused: ClassVar[_Refused] = _CONVERSATION

    messages: _Messages
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    tools: _Tools = []
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool | None = None
    reasoning_effort: Literal["none"] | None = None


class ChatBody(GenerationBody, kw_only=True):
    """With `Conversation`, the fields of a chat request."""

    refused: ClassVar[_Refused] = {
        **_OTHER_GRAMMARS,
        **_OTHER_SERVERS,
        "audio": (),
        "echo": (False,),
        "include_reasoning": (True,),
        "modalities": ([], ["text"]),
        "moderation": (),
        "prediction": (),
        "separate_reasoning": (True,),
        "store": (False,),
        "verbosity": ("medium",),
        "web_search_options": (),
    }

    max_tokens: _Positive | None = None
    max_completion_tokens: _Positive | None = None
    logprobs: bool = False
    top_logprobs: _TopCount = 0


class TokenizeBody(Body, kw_only=True):
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(Body, kw_only=True):
    tokens: Annotated[list[int], Meta(max_length=limits.MAX_TOKENIZE_TOKENS)]
    skip_special_tokens: bool = False
