"""Calls as HTTP, and replies as values. The two forms of the client differ only in their I/O."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
import msgspec
from msgspec import Struct

from kvrelay.client import _errors as errors
from kvrelay.client._values import (
    Chunk,
    Completion,
    Logprobs,
    Options,
    Piece,
    Prompt,
    SessionOptions,
    Usage,
)

_T = TypeVar("_T")
_DEFAULT_URL = "http://127.0.0.1:8000"
_CONNECT_TIMEOUT_S = 10.0
_BY_CODE: dict[str | None, type[errors.ApiError]] = {
    "aborted": errors.Aborted,
    "overloaded": errors.Overloaded,
    "session_not_found": errors.NotFound,
}
_BY_STATUS: dict[int | None, type[errors.ApiError]] = {
    400: errors.InvalidRequest,
    401: errors.Unauthorized,
    403: errors.Unauthorized,
    404: errors.NotFound,
    413: errors.InvalidRequest,
    429: errors.Overloaded,
}


class Call(Struct, frozen=True):
    method: str
    path: str
    body: bytes | None = None


class Named(Struct):
    id: str


class Context(Struct):
    token_ids: list[int]


class _Choice(Struct):
    text: str
    finish_reason: str | None
    logprobs: Logprobs | None


class _Details(Struct):
    cached_tokens: int


class _Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _Details


class _Answer(Struct):
    id: str
    choices: tuple[_Choice]
    usage: _Usage


class _Error(Struct):
    message: str
    code: str | None = None
    param: str | None = None


class _Envelope(Struct):
    error: _Error | None = None


def http_options(base_url: str | None, api_key: str | None, timeout_s: float) -> dict[str, Any]:
    """The arguments of an httpx client."""
    url = (base_url or os.environ.get("OPENAI_BASE_URL") or _DEFAULT_URL).strip()
    if not url.lower().startswith(("http://", "https://")):
        raise ValueError("the base URL must start with http:// or https://")
    headers = {"content-type": "application/json"}
    if key := (os.environ.get("OPENAI_API_KEY", "") if api_key is None else api_key).strip():
        headers["authorization"] = f"Bearer {key}"
    return {
        "base_url": url.rstrip("/").removesuffix("/v1"),
        "headers": headers,
        "timeout": httpx.Timeout(timeout_s, connect=min(timeout_s, _CONNECT_TIMEOUT_S)),
        "verify": httpx.create_ssl_context(),
        # A call must not wait for a connection behind the streams that it may be meant to abort.
        "limits": httpx.Limits(max_connections=None),
    }


def create_call(options: SessionOptions) -> Call:
    _check_names(options, SessionOptions.__optional_keys__)
    return Call("POST", "/v1/sessions", msgspec.json.encode(options))


def session_call(method: str, session_id: str) -> Call:
    return Call(method, f"/v1/sessions/{quote(session_id, safe='')}")


def request_call(method: str, request_id: str) -> Call:
    return Call(method, f"/v1/requests/{quote(request_id, safe='')}")


def input_call(session_id: str, piece: Prompt | Piece, options: Options, *, stream: bool) -> Call:
    if isinstance(piece, Piece):
        options, piece = options | piece.options, piece.prompt
    if isinstance(piece, bytes | bytearray):
        raise TypeError("a piece is a str or token ids: decode the bytes first")
    _check_names(options, Options.__optional_keys__)
    fields = {**options, **options.get("extra_body", {}), "stream": stream}
    fields.pop("extra_body", None)
    fields["prompt"] = piece if isinstance(piece, str) else list(piece)
    if stream:
        fields["stream_options"] = {"continuous_usage_stats": True}
    path = f"{session_call('POST', session_id).path}/input"
    # msgspec would write NaN as null, which the server takes for the default.
    return Call("POST", path, json.dumps(fields, default=_plain).encode())


def _plain(value: Any) -> object:
    """A NumPy or torch value, or any mapping or sequence, as JSON's own types."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else list(value)


def check_pieces(pieces: object) -> None:
    if isinstance(pieces, str):
        raise TypeError("this takes an iterable of pieces, and a str would go a letter at a time")


def _check_names(options: Mapping[str, object], known: frozenset[str]) -> None:
    """The server ignores a field that it does not know, which would hide a typing error."""
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"unknown option {unknown[0]!r}")


@contextlib.contextmanager
def transport_errors(url: httpx.URL) -> Iterator[None]:
    try:
        yield
    except httpx.RequestError as error:
        cause = f"{type(error).__name__}: {error}".removesuffix(": ")
        raise errors.ConnectionFailed(f"no reply from {url.netloc.decode()} ({cause})") from error


def check(reply: httpx.Response) -> None:
    """Raise the error that a reply holds. Unless it is a success, it must have been read."""
    if reply.is_success:
        return
    error = None
    with contextlib.suppress(msgspec.DecodeError):  # A proxy's errors have another shape.
        error = msgspec.json.decode(reply.content, type=_Envelope).error
    error = error or _Error(f"HTTP {reply.status_code}: {reply.text:.200}")
    raise _api_error(error, reply.status_code, reply)


def parse(data: bytes, kind: type[_T]) -> _T:
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise errors.KvrelayError(f"the reply is not one of kvrelay's: {error}") from error


def completion(data: bytes) -> Completion:
    whole = _chunk(data)
    if whole.finish_reason is None:
        raise errors.KvrelayError("the reply is not one of kvrelay's: it has no finish_reason")
    return Completion(whole.id, whole.text, whole.finish_reason, whole.usage, whole.logprobs)


class Events:
    """Server-sent events, from bytes: httpx's own lines also end at U+2028, which text may hold."""

    def __init__(self, reply: httpx.Response) -> None:
        self._reply = reply
        self._unfinished = bytearray()
        self._done = False

    def feed(self, data: bytes) -> Iterator[Chunk]:
        self._unfinished += data
        if b"\n" not in data:
            return
        *lines, self._unfinished = self._unfinished.split(b"\n")
        for line in lines:
            if not line.startswith(b"data:"):
                continue
            event = bytes(line[5:]).strip()
            if event == b"[DONE]":
                self._done = True
            elif error := parse(event, _Envelope).error:
                raise _api_error(error, None, self._reply)
            else:
                yield _chunk(event)

    def end(self) -> None:
        if not self._done:
            raise errors.ConnectionFailed("the stream closed before its end")


def _chunk(data: bytes) -> Chunk:
    answer = parse(data, _Answer)
    (choice,), counts = answer.choices, answer.usage
    cached_tokens = counts.prompt_tokens_details.cached_tokens
    usage = Usage(counts.prompt_tokens, counts.completion_tokens, cached_tokens)
    return Chunk(answer.id, choice.text, choice.finish_reason, usage, choice.logprobs)


def _api_error(error: _Error, status: int | None, reply: httpx.Response) -> errors.ApiError:
    kind = _BY_CODE.get(error.code) or _BY_STATUS.get(status, errors.ApiError)
    return kind(error.message, status, error.code, error.param, reply.headers.get("x-request-id"))
