"""OpenAI's JSON for an answer, whole or as server-sent events."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import groupby
from typing import Any, ClassVar

import orjson
from msgspec import structs

from kvrelay.frontend.api.answer import Answer, Piece
from kvrelay.frontend.api.job import Job
from kvrelay.frontend.api.model import ServedModel
from kvrelay.frontend.api.responses import error_body, new_id
from kvrelay.frontend.api.structure.reader import CallDelta
from kvrelay.protocol.sampling import MIN_LOGPROB, Token

_Json = dict[str, Any]


class Shape(ABC):
    """The envelope, which completions and chat share. Each fills in its own kind of choice."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, job: Job, model: ServedModel) -> None:
        self.job = job
        self.vocabulary = model.vocabulary
        self.request_id = new_id(self.id_prefix)
        self._head = {
            "id": self.request_id,
            "object": self.chunk_object if job.stream else self.whole_object,
            "created": int(time.time()),
            "model": model.name,
        }
        # Events differ only in their choice, so the rest is encoded once.
        self._event_start = b"data: " + orjson.dumps(self._head)[:-1] + b',"choices":['
        self._event_end = b'],"usage":null}\n\n' if job.final_usage else b"]}\n\n"

    @abstractmethod
    def _choice(self, whole: Piece) -> _Json: ...

    @abstractmethod
    def _delta(self, piece: Piece) -> _Json: ...

    def whole(self, pieces: Sequence[Piece], answer: Answer) -> bytes:
        by_choice: list[list[Piece]] = [[] for _ in range(len(self.job.prompts) * self.job.n)]
        for piece in pieces:
            by_choice[piece.index].append(piece)
        # Choice by choice, so that no one call holds the GIL for long.
        choices = [orjson.Fragment(orjson.dumps(self._choice(_join(own)))) for own in by_choice]
        return orjson.dumps(self._head | {"choices": choices, "usage": self._total_usage(answer)})

    def opening(self, answer: Answer) -> bytes:
        """The events that precede any token."""
        return b""

    def event(self, piece: Piece, answer: Answer) -> bytes:
        return self._event(self._delta(piece), piece, answer)

    def events(self, pieces: Sequence[Piece], answer: Answer) -> bytes:
        return b"".join([self.event(piece, answer) for piece in pieces])

    def closing(self, answer: Answer) -> bytes:
        """SDKs take a clean close for success, so a failure has to be an event."""
        last = None
        if answer.error is not None:
            last = error_body(answer.error)
        elif self.job.final_usage:
            last = self._head | {"choices": [], "usage": self._total_usage(answer)}
        return (b"data: %b\n\n" % orjson.dumps(last) if last else b"") + b"data: [DONE]\n\n"

    def _event(self, delta: _Json, piece: Piece, answer: Answer) -> bytes:
        end = self._event_end
        if self.job.continuous_usage:
            prompt_index = piece.index // self.job.n
            prompt_tokens = len(self.job.prompts[prompt_index].tokens)
            usage = _usage(prompt_tokens, answer.cached_tokens[prompt_index], piece.generated)
            end = b'],"usage":%b}\n\n' % orjson.dumps(usage)
        return self._event_start + orjson.dumps(delta) + end

    def _total_usage(self, answer: Answer) -> _Json:
        prompt_tokens = sum(len(prompt.tokens) for prompt in self.job.prompts)
        return _usage(prompt_tokens, sum(answer.cached_tokens), answer.generated)


class CompletionShape(Shape):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _choice(self, whole: Piece) -> _Json:
        return self._delta(whole)

    def _delta(self, piece: Piece) -> _Json:
        return {
            "index": piece.index,
            "text": piece.text,
            "logprobs": self._logprobs(piece) if self.job.logprobs else None,
            "finish_reason": piece.finish,
        }

    def _logprobs(self, piece: Piece) -> _Json:
        return {
            "tokens": [self.vocabulary.label(token.id) for token in piece.tokens],
            "token_logprobs": [_finite(token.logprob) for token in piece.tokens],
            "top_logprobs": [self._top(token) for token in piece.tokens],
            "text_offset": piece.offsets,
        }

    def _top(self, token: Token) -> _Json | None:
        """The likeliest tokens and the chosen one. If two share a label, the likelier keeps it."""
        if token.logprob is None:
            return None
        top: _Json = {}
        for token_id, logprob in (*token.top, (token.id, token.logprob)):
            top.setdefault(self.vocabulary.label(token_id), _finite(logprob))
        return top


class ChatShape(Shape):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening(self, answer: Answer) -> bytes:
        # SDKs join deltas, and an answer that is only calls must come out with null content.
        content = None if self.job.markup and self.job.markup.calls else ""
        role = {"delta": {"role": "assistant", "content": content}}
        empty = [Piece(index, "", None, 0) for index in range(self.job.n)]
        return b"".join(self._event(self._delta(piece) | role, piece, answer) for piece in empty)

    def _choice(self, whole: Piece) -> _Json:
        message = {"role": "assistant", "content": None, "refusal": None} | _message(whole)
        if whole.calls:
            message["tool_calls"] = _whole_calls(whole.calls)
        return {
            "index": whole.index,
            "message": message,
            "logprobs": self._logprobs(whole.tokens) if whole.tokens else None,
            "finish_reason": whole.finish,
        }

    def _delta(self, piece: Piece) -> _Json:
        delta: _Json = _message(piece) if self.job.markup else {"content": piece.text}
        if piece.calls:
            delta["tool_calls"] = [{"index": call.index} | _call(call) for call in piece.calls]
        return {
            "index": piece.index,
            "delta": delta,
            "logprobs": self._logprobs(piece.tokens) if piece.tokens else None,
            "finish_reason": piece.finish,
        }

    def _logprobs(self, tokens: Sequence[Token]) -> _Json:
        content = [
            self._entry(token.id, token.logprob)
            | {"top_logprobs": [self._entry(*rival) for rival in token.top]}
            for token in tokens
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token_id: int, logprob: float | None) -> _Json:
        return {
            "token": self.vocabulary.label(token_id),
            "logprob": _finite(logprob),
            "bytes": tuple(self.vocabulary.pieces[token_id]),
        }


def _message(piece: Piece) -> _Json:
    fields: _Json = {"reasoning_content": piece.reasoning} if piece.reasoning else {}
    if piece.text or piece.finish not in (None, "tool_calls"):
        fields["content"] = piece.text
    return fields


def _call(delta: CallDelta) -> _Json:
    if delta.id is None:
        return {"function": {"arguments": delta.arguments}}
    function = {"name": delta.name, "arguments": delta.arguments}
    return {"id": delta.id, "type": "function", "function": function}


def _whole_calls(deltas: Sequence[CallDelta]) -> list[_Json]:
    calls = [list(own) for _, own in groupby(deltas, lambda delta: delta.index)]
    return [
        _call(structs.replace(own[0], arguments="".join([delta.arguments for delta in own])))
        for own in calls
    ]


def _join(pieces: list[Piece]) -> Piece:
    last = pieces[-1]
    return Piece(
        last.index,
        "".join([piece.text for piece in pieces]),
        last.finish,
        last.generated,
        [token for piece in pieces for token in piece.tokens],
        [offset for piece in pieces for offset in piece.offsets],
        "".join([piece.reasoning for piece in pieces]),
        [call for piece in pieces for call in piece.calls],
    )


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, MIN_LOGPROB)


def _usage(prompt_tokens: int, cached_tokens: int, generated: int) -> _Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": generated,
        "total_tokens": prompt_tokens + generated,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }
