"""Traces in Mooncake's format: a request on each line, with an id for each block of its prompt."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from kvrelay.bench.prompts import Prompts, Request
from kvrelay.bench.settings import TraceSettings
from kvrelay.runtime.errors import StartupError

_Length = Annotated[int, msgspec.Meta(ge=0, le=2**24)]


class Entry(msgspec.Struct, frozen=True):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e18)]
    """In milliseconds."""
    input_length: _Length
    output_length: _Length
    hash_ids: list[int | str]


def read_trace(path: str, block_tokens: int, limit: int | None) -> list[Entry]:
    """The earliest `limit` requests, in order of time."""
    decoder, entries = msgspec.json.Decoder(Entry, strict=False), []
    try:
        with Path(path).expanduser().open(encoding="utf-8-sig", errors="replace") as lines:
            for number, line in enumerate(lines, 1):
                if not line.strip():
                    continue
                try:
                    entry = decoder.decode(line)
                except msgspec.DecodeError as error:
                    raise StartupError(f"{path}, line {number}: {error}") from None
                if len(entry.hash_ids) > entry.input_length // block_tokens + 1:
                    raise StartupError(
                        f"{path}, line {number}: {len(entry.hash_ids)} hash ids are too many for "
                        f"{entry.input_length} tokens in blocks of {block_tokens}; "
                        "set --trace-block-tokens"
                    )
                entries.append(entry)
    except OSError as error:
        raise StartupError(f"cannot read the trace {path}: {error.strerror}") from None
    if not entries:
        raise StartupError(f"the trace {path} holds no request")
    return sorted(entries, key=lambda entry: entry.timestamp)[:limit]


def replay(
    entries: Sequence[Entry], settings: TraceSettings, prompts: Prompts
) -> Iterator[tuple[float, Request]]:
    """Each request with its time in seconds, made only when it is next, since traces are large.

    Blocks shrink with the prompts, so scaling keeps the share of tokens that a cache could serve.
    """
    block_tokens = max(1, round(settings.trace_block_tokens * settings.length_scale))
    for entry in entries:
        length = max(1, math.ceil(entry.input_length * block_tokens / settings.trace_block_tokens))
        prompt = [token for key in entry.hash_ids for token in prompts.block(key, block_tokens)]
        prompt = prompt[:length] + prompts.fresh(max(0, length - len(prompt)))
        output_tokens = max(1, round(entry.output_length * settings.length_scale))
        at_s = (entry.timestamp - entries[0].timestamp) / 1e3 / settings.speedup
        yield at_s, Request(prompt, output_tokens)
