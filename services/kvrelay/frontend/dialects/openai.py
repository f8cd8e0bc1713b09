"""What OpenAI's APIs share in a request: its fields, and its errors.

The fields include vLLM's and SGLang's extensions.
"""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from kvrelay.frontend import limits
from kvrelay.frontend.errors import ApiError, invalid, unsupported
from kvrelay.frontend.fields import (
    Bias,
    Body,
    CacheSalt,
    Count,
    Fraction,
    Json,
    Penalty,
    Priority,
    Refused,
    RepetitionPenalty,
    StopString,
    Temperature,
    TopK,
    TopLogprobs,
)
from kvrelay.frontend.text.conversation import (
    JsonOutput,
    LarkOutput,
    OneOfOutput,
    OutputFormat,
    RegexOutput,
    SamplingOptions,
)

_Schema = str | Json
_BadWord = Annotated[str, Meta(min_length=1, max_length=limits.MAX_BAD_WORD_CHARS)]
_Regex = Annotated[str, Meta(min_length=1, max_length=limits.MAX_GRAMMAR_BYTES)]
_Choices = Annotated[list[str], Meta(min_length=1, max_length=limits.MAX_GRAMMAR_BYTES // 8)]

_OUTPUT_FIELDS = (
    *("response_format", "structured_outputs", "json_schema", "regex"),
    *("guided_json", "guided_regex", "guided_choice"),
)
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


class JsonSchema(Struct):
    schema: Json
    strict: bool | None = None


class ResponseFormat(Struct):
    type: str
    json_schema: JsonSchema | None = None
    schema: Json | None = None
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


class CustomGrammar(Struct, kw_only=True):
    """What a custom tool's input must match."""

    syntax: Literal["lark", "regex"] = "lark"
    definition: Annotated[str, Meta(max_length=limits.MAX_GRAMMAR_BYTES)] = ""

    def output(self, param: str) -> LarkOutput | RegexOutput:
        param = f"{param}.definition"
        if not self.definition:
            raise invalid(param, "this field is required")
        return (LarkOutput if self.syntax == "lark" else RegexOutput)(self.definition, param)


class OpenAiBody(Body, kw_only=True):
    refused: ClassVar[Refused] = {
        "ebnf": (),
        "grammar": (),
        "guided_grammar": (),
        "guided_whitespace_pattern": (),
        "structural_tag": (),
        "custom_logit_processor": (),
        "detokenize": (True,),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "logprob_token_ids": ([],),
        "lora_path": (),
        "no_stop_trim": (False,),
        "prompt_logprob_token_ids": ([],),
        "repetition_detection": (),
        "return_hidden_states": (False,),
        "return_routed_experts": (False,),
        "return_token_offsets": (False,),
        "return_tokens_as_token_ids": (False,),
        "rid": (),
        "session_params": (),
        "stop_regex": ([],),
        "thinking_token_budget": (),
        "truncation_side": ("left",),
        "use_beam_search": (False,),
    }

    n: Annotated[int, Meta(ge=1, le=limits.MAX_N)] = 1
    best_of: int | None = None
    seed: int | None = None
    temperature: Temperature = 1.0
    top_p: Fraction = 1.0
    top_k: TopK = 0
    min_p: Fraction = 0.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: RepetitionPenalty = 1.0
    logit_bias: Annotated[dict[str, Bias], Meta(max_length=limits.MAX_LOGIT_BIASES)] = {}
    allowed_token_ids: (
        Annotated[list[int], Meta(min_length=1, max_length=limits.MAX_TOKENIZE_TOKENS)] | None
    ) = None
    bad_words: Annotated[list[_BadWord], Meta(max_length=limits.MAX_BAD_WORDS)] = []
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    prompt_logprobs: TopLogprobs | None = None
    return_token_ids: bool = False
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Count = 0
    stop: StopString | Annotated[list[StopString], Meta(max_length=limits.MAX_STOP_STRINGS)] = []
    stop_token_ids: Annotated[list[int], Meta(max_length=limits.MAX_STOP_TOKENS)] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    cache_salt: CacheSalt = ""
    priority: Priority = 0
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: _Schema | None = None
    guided_regex: _Regex | None = None
    guided_choice: _Choices | None = None
    json_schema: _Schema | None = None
    regex: _Regex | None = None


def sampling_options(
    body: OpenAiBody, logprobs: int | None, default_max_tokens: int | None = None
) -> SamplingOptions:
    if body.best_of not in (None, 1, body.n):
        raise unsupported("best_of", " unless it equals n")
    for key in body.logit_bias:
        if not (key.isascii() and key.isdigit() and len(key) <= 18):
            raise invalid("logit_bias", f"{key!r:.40} is not a token id")
    if body.truncate_prompt_tokens == 0:
        raise invalid("truncate_prompt_tokens", "it must be at least 1, or -1 for all that fit")
    if body.prompt_logprobs is not None and body.stream:
        raise unsupported("prompt_logprobs", " in a stream")
    length_param = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    return SamplingOptions(
        n=body.n,
        max_tokens=getattr(body, length_param),
        default_max_tokens=default_max_tokens,
        min_tokens=body.min_tokens,
        seed=body.seed,
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        min_p=body.min_p,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=body.repetition_penalty,
        logit_bias={int(key): bias for key, bias in body.logit_bias.items()},
        logprobs=logprobs,
        prompt_logprobs=body.prompt_logprobs,
        keep_tokens=body.return_token_ids,
        allowed_token_ids=body.allowed_token_ids or (),
        bad_words=body.bad_words,
        truncate_prompt_tokens=body.truncate_prompt_tokens,
        stops=[body.stop] if isinstance(body.stop, str) else body.stop,
        keep_stop=body.include_stop_str_in_output,
        stop_token_ids=body.stop_token_ids,
        ignore_eos=body.ignore_eos,
        skip_special=body.skip_special_tokens,
        cache_salt=body.cache_salt,
        priority=body.priority,
        params={"max_tokens": length_param, "stops": "stop", "keep_tokens": "return_token_ids"},
    )


def has_output_format(fields: Json) -> bool:
    return any(fields.get(name) not in (None, []) for name in _OUTPUT_FIELDS)


def output_format(body: OpenAiBody) -> OutputFormat | None:
    first, second, *_ = *_output_formats(body), None, None
    if first and second:
        raise invalid(second.param, f"it cannot be combined with {first.param}")
    return first


def _output_formats(body: OpenAiBody) -> Iterator[OutputFormat]:
    options = body.structured_outputs or StructuredOutputs()
    compact = bool(options.disable_any_whitespace)
    if body.response_format and body.response_format.type != "text":
        yield _response_format(body.response_format, compact=compact)
    for name in ("grammar", "structural_tag", "whitespace_pattern"):
        if getattr(options, name) is not None:
            raise unsupported(f"structured_outputs.{name}")
    for param, schema in (
        ("structured_outputs.json", options.json),
        ("structured_outputs.json_object", {"type": "object"} if options.json_object else None),
        ("guided_json", body.guided_json),
        ("json_schema", body.json_schema),
    ):
        if schema is not None:
            yield JsonOutput(schema, param, compact=compact)
    for param, regex in (
        ("structured_outputs.regex", options.regex),
        ("guided_regex", body.guided_regex),
        ("regex", body.regex),
    ):
        if regex is not None:
            yield RegexOutput(regex, param)
    for param, choices in (
        ("structured_outputs.choice", options.choice),
        ("guided_choice", body.guided_choice),
    ):
        if choices is not None:
            yield OneOfOutput(choices, param)


def _response_format(wanted: ResponseFormat, *, compact: bool) -> JsonOutput:
    if wanted.type == "json_object":
        schema = {"type": "object"} | (wanted.schema or {})
        return JsonOutput(schema, "response_format", compact=compact)
    if wanted.type != "json_schema":
        raise unsupported("response_format.type", ": use text, json_object or json_schema")
    if wanted.json_schema is None:
        raise invalid("response_format.json_schema", "this field is required")
    param, lenient = "response_format.json_schema.schema", wanted.json_schema.strict is False
    return JsonOutput(wanted.json_schema.schema, param, lenient=lenient, compact=compact)


def error_body(error: ApiError) -> Json:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }
