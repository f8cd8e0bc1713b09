"""Read a request's body as JSON, within limits and without holding up other streams."""

import asyncio
import codecs
import contextlib
import json
import re
import zlib
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
import orjson
from starlette.requests import ClientDisconnect, Request

from kvrelay.frontend.errors import ApiError, invalid
from kvrelay.frontend.fields import Json, check_nesting
from kvrelay.frontend.http.request_ids import note_body
from kvrelay.frontend.limits import (
    GRAMMAR_CHARGE_BYTES,
    MAX_BODY_BYTES,
    MAX_BRACKETS,
    MAX_PREPARING_BYTES,
)

_T = TypeVar("_T")
_INLINE_BYTES = 4096
"""About a millisecond of tokenizing. Bodies this small never queue behind big ones."""
_DIAGNOSE_BYTES = 2**20
_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(b"%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)


class BodyReader:
    def __init__(self) -> None:
        self._tokenizing = ThreadPoolExecutor(4, thread_name_prefix="tokenize")
        self._compiling = ThreadPoolExecutor(4, thread_name_prefix="compile")
        """Threads of their own, so that slow grammars hold up no request that has none."""
        self._preparing_bytes = 0

    async def read(
        self,
        request: Request,
        prepare: Callable[[Json], _T],
        needs_grammar: Callable[[Json], bool] | None = None,
        fetch: Callable[[Json], Awaitable[int]] | None = None,
    ) -> _T:
        """Return `prepare` of the body's fields. It may run on another thread.

        `fetch` first gets whatever the unchecked fields refer to, and returns its size in bytes.
        """
        body = await _receive(request)
        coding = request.headers.get("content-encoding", "").lower()
        if coding in ("gzip", "x-gzip", "deflate"):
            body = await self._run(self._tokenizing, len(body), _inflate, body)
        elif coding not in ("", "identity"):
            message = f"The Content-Encoding {coding!r:.40} is not supported. Use gzip, or none."
            raise ApiError(415, message, code="unsupported_encoding")
        size, small = len(body), len(body) <= _INLINE_BYTES
        fields = parse(body) if small else await self._run(self._tokenizing, size, parse, body)
        note_body(request.scope, fields)
        if fetch:
            size += await fetch(fields)
            small = size <= _INLINE_BYTES
        if needs_grammar and needs_grammar(fields):
            size = max(size, GRAMMAR_CHARGE_BYTES)
            return await self._run(self._compiling, size, prepare, fields)
        return (
            prepare(fields) if small else await self._run(self._tokenizing, size, prepare, fields)
        )

    async def _run(
        self, threads: ThreadPoolExecutor, size: int, work: Callable[[Any], _T], argument: object
    ) -> _T:
        if self._preparing_bytes + size > MAX_PREPARING_BYTES:
            message = "Too many long prompts and grammars wait to be prepared."
            raise ApiError(429, message, code="overloaded")
        self._preparing_bytes += size
        try:
            return await asyncio.wrap_future(threads.submit(work, argument))
        finally:
            self._preparing_bytes -= size


async def _receive(request: Request) -> bytearray:
    declared = int(request.headers.get("content-length", 0))
    body = bytearray()
    if declared <= MAX_BODY_BYTES:
        try:
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    break
            else:
                return body
        except ClientDisconnect:
            raise ApiError(400, "The connection closed before the body ended.") from None
    raise _too_large()


def _inflate(packed: bytearray) -> bytearray:
    """It never holds more than the limit, however much the bytes stand for."""
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # With gzip's header, or with zlib's.
    try:
        body = inflater.decompress(packed, MAX_BODY_BYTES + 1)
    except zlib.error as error:
        raise ApiError(400, f"The body does not match its Content-Encoding: {error}") from None
    if len(body) > MAX_BODY_BYTES:
        raise _too_large()
    if not inflater.eof or inflater.unused_data:
        raise ApiError(400, "The compressed body is cut short, or has bytes after its end.")
    return bytearray(body)


def _too_large() -> ApiError:
    return ApiError(413, f"The body is over {MAX_BODY_BYTES} bytes.", code="request_too_large")


def _check_utf8(body: bytes | bytearray) -> None:
    """Name the true cause where JSON's parser would blame a character. UTF-16 is full of NULs."""
    try:
        if "\0" not in body.decode()[:4]:
            return
    except UnicodeDecodeError:
        pass
    hint = "Convert it from UTF-16 or another encoding, or declare its Content-Encoding."
    raise ApiError(400, f"The body is not UTF-8 text. {hint}") from None


def parse(body: bytes | bytearray) -> Json:
    """Every number in the result is finite, and every string can be encoded as UTF-8."""
    if body.startswith(codecs.BOM_UTF8):
        body = body.removeprefix(codecs.BOM_UTF8)
    if body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
        raise ApiError(400, f"The body has more than {MAX_BRACKETS} opening brackets and braces.")
    try:
        fields = _loads(body)
    except orjson.JSONDecodeError as error:
        _check_utf8(body)
        if name := _field_at_fault(body):
            raise invalid(name, f"not valid JSON: {error}") from None
        raise ApiError(400, f"The body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.")
    for name, value in fields.items():
        check_nesting(value, name)
    return fields


def _loads(body: bytes | bytearray) -> Any:
    """A conversation's history comes back with every turn, so its flaws are mended."""
    try:
        fields = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        # A JavaScript client that cuts an emoji leaves a lone surrogate. In a plain prompt it
        # stays an error: the other half may be in a session's next piece.
        body = _LONE_SURROGATE.sub(rb"\\ufffd", body.replace(b"\\\\", rb"\u005c"))
        try:
            fields = orjson.loads(body)
        except orjson.JSONDecodeError:
            raise error from None
        if not (isinstance(fields, dict) and fields.keys() & {"messages", "input"}):
            raise
    # orjson rounds an integer of more than 64 bits, which a past call's arguments may hold.
    if isinstance(fields, dict) and "messages" in fields and _has_long_number(body):
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            fields["messages"] = msgspec.json.decode(body, type=_History).messages
    return fields


def _has_long_number(body: bytes | bytearray) -> bool:
    return b"0" * 19 in body.translate(_DIGITS_AS_ZEROS)


class _History(msgspec.Struct):
    messages: Any


def _field_at_fault(body: bytes | bytearray) -> str | None:
    """Find the field with a NaN or a lone surrogate, which lenient encoders write.

    orjson gives only an offset. The standard parser accepts both, but is slow on a big body.
    """
    if len(body) > _DIAGNOSE_BYTES:
        return None
    with contextlib.suppress(ValueError, RecursionError):
        fields = json.loads(body)
        for name, value in fields.items() if isinstance(fields, dict) else ():
            try:
                orjson.loads(json.dumps(value))
            except orjson.JSONDecodeError:
                return str(name) if name.isidentifier() else None
    return None
