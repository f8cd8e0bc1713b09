"""From a body to a Generation, or to the count of its prompt's tokens."""

from typing import Annotated

from msgspec import Meta

from kvrelay.frontend import limits
from kvrelay.frontend.dialects.base import Encoder
from kvrelay.frontend.dialects.messages.history import HistoryBody, conversation_of
from kvrelay.frontend.dialects.messages.reply import MessageEncoder
from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.fields import (
    CacheSalt,
    Count,
    Fraction,
    Json,
    Priority,
    RepetitionPenalty,
    StopString,
    Temperature,
    TopK,
)
from kvrelay.frontend.generation import Generation
from kvrelay.frontend.text.conversation import Conversation, SamplingOptions
from kvrelay.frontend.text.model import ServedModel
from kvrelay.frontend.text.prepare import encode_chat, prepare_chat

_TOO_LONG = "context_length_exceeded"


class MessagesBody(HistoryBody, kw_only=True):
    max_tokens: Count
    stream: bool = False
    stop_sequences: Annotated[list[StopString], Meta(max_length=limits.MAX_STOP_STRINGS)] = []
    temperature: Temperature = 1.0
    top_p: Fraction = 1.0
    top_k: TopK = 0
    # Anthropic has none of these. They are as in chat.
    min_p: Fraction = 0.0
    repetition_penalty: RepetitionPenalty = 1.0
    seed: int | None = None
    cache_salt: CacheSalt = ""
    priority: Priority = 0


def needs_grammar(fields: Json) -> bool:
    config = fields.get("output_config")
    has_format = isinstance(config, dict) and config.get("format")
    return bool(has_format or fields.get("output_format") or fields.get("tools"))


def parse(model: ServedModel, fields: Json) -> tuple[Generation, Encoder]:
    body = MessagesBody.parse(model.with_sampling_defaults(fields))
    model.check_name(body.model)
    options = SamplingOptions(
        # Clients send the most that Anthropic's models can write, so it is cut to what fits.
        max_tokens=None if body.max_tokens else 0,
        default_max_tokens=body.max_tokens,
        seed=body.seed,
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        min_p=body.min_p,
        repetition_penalty=body.repetition_penalty,
        stops=body.stop_sequences,
        cache_salt=body.cache_salt,
        priority=body.priority,
        params={"stops": "stop_sequences"},
    )
    conversation = conversation_of(body)
    try:
        generation = prepare_chat(model, conversation, options)
    except ApiError as error:
        if error.code != _TOO_LONG:
            raise
        raise _too_long(model, _count(model, conversation)) from None
    return generation, MessageEncoder(model.name, body.max_tokens, stream=body.stream)


def count_tokens(model: ServedModel, fields: Json) -> Json:
    body = HistoryBody.parse(fields)
    model.check_name(body.model)
    return {"input_tokens": _count(model, conversation_of(body))}


def _count(model: ServedModel, conversation: Conversation) -> int:
    encoding = encode_chat(model, conversation)
    if encoding is None:
        raise _too_long(model, limits.MAX_TOKENIZE_TOKENS, " (and counting stopped there)")
    return len(encoding)


def _too_long(model: ServedModel, count: int, remark: str = "") -> ApiError:
    """Claude Code reads both numbers from these words, and shortens its history to fit."""
    # A prompt that just fills the context leaves no token for the answer.
    most = min(model.context_len, count - 1)
    message = f"prompt is too long: {count} tokens > {most} maximum{remark}"
    return ApiError(400, message, param="messages", code=_TOO_LONG)
