"""Saves, reads and deletes whole responses. Each belongs to the key that made it."""

import asyncio
import contextlib
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
from msgspec import Raw

from kvrelay.frontend import limits
from kvrelay.frontend.dialects.responses import items
from kvrelay.frontend.dialects.responses.body import Asked, Earlier
from kvrelay.frontend.dialects.responses.encoder import response_json, running_state
from kvrelay.frontend.dialects.responses.items import Item
from kvrelay.frontend.errors import ApiError, invalid
from kvrelay.frontend.fields import Json
from kvrelay.frontend.stored import log
from kvrelay.frontend.stored.log import Computed, Ending, Head
from kvrelay.state.responses import Exchange, Read, ResponseTable, Write
from kvrelay.state.store import StoreError, StoreFull

logger = logging.getLogger(__name__)

_READS_AT_ONCE = 16


@dataclass(frozen=True, slots=True)
class Stored:
    head: Head
    state: Json
    """The response's fields that change."""
    ended: bool

    @classmethod
    def read(cls, data: bytes) -> "Stored":
        head, start = log.read_head(data)
        if ending := log.read_ending(data):
            return cls(head, ending.fields, ended=True)
        entries = (entry for batch in log.read_entries(data[start:]) for entry in batch)
        begun = any(isinstance(entry, Computed) for entry in entries)
        return cls(head, running_state("in_progress" if begun else "queued"), ended=False)

    def json(self) -> bytes:
        return response_json(bytes(self.head.fields), self.state)

    def input(self) -> list[Item]:
        return msgspec.json.decode(self.head.input, type=list[Item])


@dataclass(slots=True)
class Fetched:
    """The logs that a request refers to. Opening them is work for the thread that parses it."""

    previous: bytes | None
    referred: list[bytes]
    ids: list[object]
    """Of the items that are referred to, with repeats."""

    @property
    def size_bytes(self) -> int:
        return len(self.previous or b"") + sum(map(len, self.referred))

    def open(self) -> Earlier:
        previous = None
        if self.previous:
            stored = Stored.read(self.previous)
            if not stored.ended:
                raise invalid("previous_response_id", "that response has not ended yet")
            previous = [*stored.input(), *_output(stored.state)]
        found: dict[str, Item] = {}
        for data in self.referred:
            ending = log.read_ending(data)
            alone = ending and data.count(b"\n") == 1
            held = [] if alone else Stored.read(data).input()
            held += _output(ending.fields) if ending else []
            found |= {item.id: item for item in held if item.id and item.id not in found}
        # One large item could be referred to thousands of times.
        sizes = {key: len(msgspec.json.encode(item)) for key, item in found.items()}
        if sum(sizes.get(str(each), 0) for each in self.ids) > limits.MAX_BODY_BYTES:
            raise _refers_to_too_much(limits.MAX_BODY_BYTES)
        return Earlier(previous, found)


def head_of(asked: Asked) -> Head:
    held = msgspec.json.encode(items.with_ids(asked.input, asked.id))
    return Head(id=asked.id, fields=Raw(asked.fields), input=Raw(held))


def name_of(owner: str, response_id: object) -> str | None:
    """Only an id of the form that we hand out may become part of a key in Redis."""
    ours = isinstance(response_id, str) and re.fullmatch(r"resp_[0-9a-f]{32}", response_id)
    return f"{owner}:{response_id}" if ours else None


class Shelf:
    def __init__(self, table: ResponseTable) -> None:
        self._table = table
        self._saving = True
        """Whether the last save worked."""

    async def save(self, name: str, head: Head, ending: Ending) -> bool:
        """False if it could not be stored, which is no reason to withhold the answer."""
        first = log.line(head)
        write = Write(name, "", "", 0, first + log.line(ending), ending_at=len(first))
        try:
            reply = await self._table.exchange(Exchange([write]))
            problem = None if reply.written[0][0] == "ok" else "there is no room"
        except StoreError as error:
            problem = str(error)
        if problem and self._saving:
            logger.warning("responses are answered but not stored: %s", problem)
        self._saving = not problem
        return self._saving

    async def read(self, name: str) -> Stored:
        (data,) = await self._read([Read(name)])
        if data is None:
            raise not_found()
        return await asyncio.to_thread(Stored.read, data)

    async def delete(self, name: str) -> None:
        with storage_errors():
            if not await self._table.delete(name):
                raise not_found()

    async def fetch(self, owner: str, fields: Json) -> Fetched:
        """Read what a request refers to. Its fields are not checked yet."""
        given = fields.get("input")
        ids = [
            item.get("id")
            for item in (given[: limits.MAX_MESSAGES] if isinstance(given, list) else ())
            if isinstance(item, dict) and items.is_reference(item.get("type"), item.get("role"))
        ]
        fetched = Fetched(None, [], ids)
        if name := name_of(owner, fields.get("previous_response_id")):
            (fetched.previous,) = await self._read([Read(name)])
        reads = [
            Read(f"{owner}:{response_id}", ending_only=in_output)
            for response_id, in_output in dict.fromkeys(filter(None, map(items.origin, ids)))
        ]
        for start in range(0, len(reads), _READS_AT_ONCE):
            batch = await self._read(reads[start : start + _READS_AT_ONCE])
            fetched.referred += filter(None, batch)
            if fetched.size_bytes > limits.MAX_FETCHED_BYTES:
                raise _refers_to_too_much(limits.MAX_FETCHED_BYTES)
        return fetched

    async def _read(self, reads: list[Read]) -> list[bytes | None]:
        with storage_errors():
            return list((await self._table.exchange(Exchange(reads=reads))).read)


@contextlib.contextmanager
def storage_errors() -> Iterator[None]:
    try:
        yield
    except StoreFull as error:
        raise ApiError(503, f"{error}.", code="redis_unavailable") from error
    except StoreError as error:
        raise unreachable() from error


def unreachable() -> ApiError:
    message = "Redis, which holds the stored responses, is unreachable or refuses the command."
    return ApiError(503, message, code="redis_unavailable")


def not_found() -> ApiError:
    message = "No response has this id: it was not stored, has expired, or was deleted or evicted."
    return ApiError(404, message, code="response_not_found")


def _output(state: Json) -> list[Item]:
    return msgspec.convert(state["output"], list[Item])


def _refers_to_too_much(limit_bytes: int) -> ApiError:
    return invalid("input", f"what it refers to is over {limit_bytes} bytes")
