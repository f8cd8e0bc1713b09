"""The stored form of a response: lines of JSON.

    Head (Computed | Waiting | token)* Ending

Only a background response has the lines in between, and its events are a function of them. So
every reader, on whichever frontend, gets the same events under the same numbers.
"""

from collections.abc import Iterator
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct

from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.fields import Json
from kvrelay.frontend.generation import Generation
from kvrelay.protocol.sampling import Finish, Token

FORMAT_VERSION = 1
"""A release that does not know a field drops it. So a field that matters needs a new version, as
does a change in the events that a log gives."""
_BATCH_BYTES = 4096
"""A few milliseconds of replay."""
_T = TypeVar("_T")


class Callee(Struct, frozen=True):
    """A tool as its client names it."""

    name: str
    namespace: str | None = None
    custom: bool = False


class Style(Struct, frozen=True):
    """What a request decides of its output's form."""

    callees: dict[str, Callee]
    """By the name that the model knows."""
    opaque_reasoning: bool


class Plan(Struct, frozen=True):
    """What a frontend needs to run a background response, or to read its tokens."""

    vocabulary: str
    """A digest of what each token id stands for."""
    generation: Generation
    style: Style


class Head(Struct, frozen=True, kw_only=True):
    version: int = FORMAT_VERSION
    id: str
    fields: Raw
    """An object with those of the response's fields that never change."""
    input: Raw
    """A list of every input item, with those of earlier responses, which may be gone first."""
    plan: Plan | None = None


class Computed(Struct, frozen=True, tag="computed"):
    cached_tokens: int
    fingerprint: str | None


class Waiting(Struct, frozen=True, tag="waiting"):
    """Nothing has happened for a while, and readers are told that the response is still alive."""


class Drawn(Struct, frozen=True, tag="drawn"):
    """A token with logprobs, or the last. Any other is a bare id."""

    token: Token
    finish: Finish | None


class Ending(Struct, frozen=True, tag="ending", kw_only=True):
    version: int = FORMAT_VERSION
    """Here too, since this line may be read alone."""
    fields: Json
    """The rest of the response's fields."""


Entry = int | Drawn | Computed | Waiting | Ending
_ENTRIES: msgspec.json.Decoder[Entry] = msgspec.json.Decoder(Entry)
_ENDING_START = b'{"type":"ending"'


class _Versioned(Struct):
    version: int


def line(value: Head | Entry) -> bytes:
    return msgspec.json.encode(value) + b"\n"


def read_head(log: bytes | bytearray) -> tuple[Head, int]:
    """Also return where the next line starts."""
    end = log.find(b"\n") + 1
    return _decode(bytes(log[:end]), Head), end


def read_ending(log: bytes | bytearray) -> Ending | None:
    """None while the response runs."""
    last = bytes(log[log.rfind(b"\n", 0, -1) + 1 :])
    return _decode(last, Ending) if last.startswith(_ENDING_START) else None


def read_entries(lines: bytes | bytearray) -> Iterator[list[Entry]]:
    """In batches, so that a caller on the event loop can pause between them."""
    start = 0
    while start < len(lines):
        end = lines.find(b"\n", start + _BATCH_BYTES) + 1 or len(lines)
        try:
            yield _ENTRIES.decode_lines(lines[start:end])
        except msgspec.DecodeError as error:
            raise incompatible(f"what is stored is damaged ({error})") from error
        start = end


class LaterFormat(ApiError):
    """A later release wrote the response."""


def incompatible(cause: str, kind: type[ApiError] = ApiError) -> ApiError:
    return kind(409, f"The response cannot be opened: {cause}.", code="response_incompatible")


def _decode(stored: bytes, kind: type[_T]) -> _T:
    try:
        version = msgspec.json.decode(stored, type=_Versioned).version
        if version == FORMAT_VERSION:
            return msgspec.json.decode(stored, type=kind)
    except msgspec.DecodeError as error:
        raise incompatible(f"what is stored is damaged ({error})") from error
    cause = f"it is stored in format {version}, and this release reads up to {FORMAT_VERSION}"
    raise incompatible(cause, LaterFormat)
