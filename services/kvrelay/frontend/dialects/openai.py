"""What OpenAI's completions and chat share: fields, the reply's envelope, and errors.

The fields include vLLM's and SGLang's extensions.
"""

import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar

import orjson
from msgspec import Meta, Struct

from kvrelay.frontend import limits
from kvrelay.frontend.dialects.base import Encoder, new_id
from kvrelay.frontend.errors import ApiError, invalid, unsupported
from kvrelay.frontend.fields import (
    Bias,
    Body,
    CacheSalt,
    Count,
    Fraction,
    Json,
    Penalty,
    Refused,
    RepetitionPenalty,
    StopString,
    Temperature,
    TopK,
)
from kvrelay.frontend.generation import Generation, Update, Usage
from kvrelay.frontend.text.conversation import (
    JsonOutput,
    OneOfOutput,
    OutputFormat,
    RegexOutput,
    SamplingOptions,
)
from kvrelay.frontend.text.model import ServedModel
from kvrelay.protocol.sampling import MIN_LOGPROB

_Schema = str | Json
_Regex = Annotated[str, Meta(min_length=1, max_length=limits.MAX_GRAMMAR_BYTES)]
_Choices = Annotated[list[str], Meta(min_length=1, max_length=limits.MAX_GRAMMAR_BYTES // 8)]

_OUTPUT_FIELDS = (
    *("response_format", "structured_outputs", "json_schema", "regex"),
    *("guided_json", "guided_regex", "guided_choice"),
)
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

FINISH_REASONS = {"stop": "stop", "length": "length", "calls": "tool_calls"}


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


class OpenAiBody(Body, kw_only=True):
    refused: ClassVar[Refused] = {
        "ebnf": (),
        "grammar": (),
        "guided_grammar": (),
        "guided_whitespace_pattern": (),
        "structural_tag": (),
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
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Count = 0
    stop: StopString | Annotated[list[StopString], Meta(max_length=limits.MAX_STOP_STRINGS)] = []
    stop_token_ids: Annotated[list[int], Meta(max_length=limits.MAX_STOP_TOKENS)] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    cache_salt: CacheSalt = ""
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
        stops=[body.stop] if isinstance(body.stop, str) else body.stop,
        keep_stop=body.include_stop_str_in_output,
        stop_token_ids=body.stop_token_ids,
        ignore_eos=body.ignore_eos,
        skip_special=body.skip_special_tokens,
        cache_salt=body.cache_salt,
        params={"max_tokens": length_param, "stops": "stop"},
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


class OpenAiEncoder(Encoder):
    """The envelope around `choices`. A stream has one chunk for each update."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: ServedModel, body: OpenAiBody, generation: Generation) -> None:
        options = body.stream_options or StreamOptions()
        if options.include_obfuscation:
            raise unsupported("stream_options.include_obfuscation")
        if body.stream_options is not None and not body.stream:
            raise invalid("stream_options", "it needs stream to be true")
        self.request_id, self.stream = new_id(self.id_prefix), body.stream
        self._final_usage = bool(options.include_usage)
        self._continuous_usage = bool(options.continuous_usage_stats)
        self._generation, self._vocabulary = generation, model.vocabulary
        self._head = {
            "id": self.request_id,
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model.name,
        }
        # Chunks differ only in their choice, so the rest is encoded once.
        self._chunk_start = b"data: " + orjson.dumps(self._head)[:-1] + b',"choices":['
        self._chunk_end = b'],"usage":null}\n\n' if self._final_usage else b"]}\n\n"

    @abstractmethod
    def _whole_choice(self, joined: Update) -> Json:
        """`joined` holds all of one choice's updates."""

    def whole(self, updates: Sequence[Update], usage: Usage) -> bytes:
        by_choice: list[list[Update]] = [[] for _ in usage.generated_tokens]
        for update in updates:
            by_choice[update.choice].append(update)
        # Choice by choice, so that no one call holds the GIL for long.
        choices = [orjson.Fragment(orjson.dumps(self._whole_choice(_join(c)))) for c in by_choice]
        return orjson.dumps(self._head | {"choices": choices, "usage": _total_usage(usage)})

    def end(self, error: ApiError | None, usage: Usage) -> bytes:
        last = None
        if error is not None:
            last = error_body(error)
        elif self._final_usage:
            last = self._head | {"choices": [], "usage": _total_usage(usage)}
        return (b"data: %b\n\n" % orjson.dumps(last) if last else b"") + b"data: [DONE]\n\n"

    def _chunk(self, choice: Json, update: Update, usage: Usage) -> bytes:
        end = self._chunk_end
        if self._continuous_usage:
            i = update.choice // self._generation.n
            so_far = _usage(usage.prompt_tokens[i], usage.cached_tokens[i], update.generated)
            end = b'],"usage":%b}\n\n' % orjson.dumps(so_far)
        return self._chunk_start + orjson.dumps(choice) + end


def error_body(error: ApiError) -> Json:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, MIN_LOGPROB)


def _join(updates: list[Update]) -> Update:
    return Update(
        updates[-1].choice,
        [event for update in updates for event in update.events],
        updates[-1].generated,
        [token for update in updates for token in update.tokens],
        [offset for update in updates for offset in update.offsets],
    )


def _total_usage(usage: Usage) -> Json:
    return _usage(sum(usage.prompt_tokens), sum(usage.cached_tokens), sum(usage.generated_tokens))


def _usage(prompt_tokens: int, cached_tokens: int, generated: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": generated,
        "total_tokens": prompt_tokens + generated,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }
