"""Parse a body as JSON. The parser holds the GIL, so what it would build is counted first."""

import codecs
import contextlib
import json
import re
from typing import Any

import msgspec
import orjson

from kvrelay.frontend.errors import ApiError, invalid
from kvrelay.frontend.fields import Json, check_nesting
from kvrelay.frontend.limits import MAX_BRACKETS, MAX_COMMAS, MAX_STRINGS

_DIAGNOSE_BYTES = 2**20
_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(b"%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_MAX_MENDED_ESCAPES = 2**21
_MAX_MENDED_SURROGATES = 2**17


def measure(body: bytes | bytearray) -> int:
    """About how many bytes the body's fields will take. Refuses one with too many values."""
    brackets, commas = body.count(b"[") + body.count(b"{"), body.count(b",")
    strings = (body.count(b'"') - body.count(b'\\"')) // 2
    for count, most, what in (
        (brackets, MAX_BRACKETS, "opening brackets and braces"),
        (commas, MAX_COMMAS, "commas"),
        (strings, MAX_STRINGS, "strings"),
    ):
        if count > most:
            raise ApiError(400, f"The body has more than {most} {what}.")
    # One emoji makes each character of its string take four bytes.
    width = 1 if body.isascii() and b"\\u" not in body else 4
    return width * len(body) + 160 * brackets + 40 * commas + 56 * strings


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
    """For a body that `measure` took. Every number is finite, and every string can be UTF-8."""
    if body.startswith(codecs.BOM_UTF8):
        body = body.removeprefix(codecs.BOM_UTF8)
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
        halves = body.count(rb"\ud") + body.count(rb"\uD")
        if not 0 < halves <= _MAX_MENDED_SURROGATES or body.count(b"\\") > _MAX_MENDED_ESCAPES:
            raise
        body = _LONE_SURROGATE.sub(rb"\\ufffd", body.replace(b"\\\\", rb"\u005c"))
        try:
            fields = orjson.loads(body)
        except orjson.JSONDecodeError:
            raise error from None
        if not (isinstance(fields, dict) and fields.keys() & {"messages", "input"}):
            raise
    # orjson rounds an integer of more than 64 bits, and these fields' numbers reach the prompt.
    exact = fields.keys() & _Prompted.__struct_fields__ if isinstance(fields, dict) else ()
    if exact and _has_long_number(body):
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            prompted = msgspec.json.decode(body, type=_Prompted)
            fields |= {name: getattr(prompted, name) for name in exact}
    return fields


def _has_long_number(body: bytes | bytearray) -> bool:
    return b"0" * 19 in body.translate(_DIGITS_AS_ZEROS)


class _Prompted(msgspec.Struct):
    messages: Any = None
    tools: Any = None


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
