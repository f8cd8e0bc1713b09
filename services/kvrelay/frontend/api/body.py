"""Read a request's body as JSON, within limits and without holding up other streams."""

import asyncio
import contextlib
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import orjson
from starlette.requests import ClientDisconnect, Request

from kvrelay.frontend.api.limits import (
    MAX_BODY_BYTES,
    MAX_BRACKETS,
    MAX_NESTING,
    MAX_PREPARING_BYTES,
)
from kvrelay.frontend.api.responses import invalid
from kvrelay.frontend.errors import ApiError

_T = TypeVar("_T")
_INLINE_BYTES = 4096
"""About a millisecond of tokenizing. Bodies this small never queue behind big ones."""
_DIAGNOSE_BYTES = 2**20


class BodyReader:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(4, thread_name_prefix="tokenize")
        self._preparing_bytes = 0

    async def read(self, request: Request, prepare: Callable[[dict[str, Any]], _T]) -> _T:
        """Return `prepare` of the body's fields. It may run on another thread."""
        body = await _receive(request)
        if len(body) <= _INLINE_BYTES:
            return prepare(parse(body))
        if self._preparing_bytes + len(body) > MAX_PREPARING_BYTES:
            raise ApiError(429, "Too many long prompts wait to be tokenized.", code="overloaded")
        self._preparing_bytes += len(body)
        try:
            return await asyncio.wrap_future(self._threads.submit(lambda: prepare(parse(body))))
        finally:
            self._preparing_bytes -= len(body)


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
    raise ApiError(413, f"The body is over {MAX_BODY_BYTES} bytes.", code="request_too_large")


def parse(body: bytes | bytearray) -> dict[str, Any]:
    """Every number in the result is finite, and every string can be encoded as UTF-8."""
    if body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
        raise ApiError(400, f"The body has more than {MAX_BRACKETS} opening brackets and braces.")
    try:
        fields = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        if name := _field_at_fault(body):
            raise invalid(name, f"not valid JSON: {error}") from None
        raise ApiError(400, f"The body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.")
    for name, value in fields.items():
        if _too_deep(value):
            raise invalid(name, f"nested more than {MAX_NESTING} levels deep")
    return fields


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


def _too_deep(value: object) -> bool:
    level: list[Any] = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        if not level:
            return False
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
    return bool(level)
