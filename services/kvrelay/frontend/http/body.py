"""Receive a request's body and prepare it, within its tenant's share of memory and threads."""

import asyncio
import contextlib
import zlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from kvrelay.frontend import limits
from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.fields import Json
from kvrelay.frontend.http.claims import claim_of
from kvrelay.frontend.http.json_body import measure, parse
from kvrelay.frontend.http.lanes import Lane
from kvrelay.frontend.http.request_ids import note_body
from kvrelay.frontend.memory import Claim
from kvrelay.frontend.text.windows import WINDOW_CHARS

_T = TypeVar("_T")
_INLINE_BYTES = 4096
"""About a millisecond of tokenizing. Bodies this small never queue."""
_LIGHT_BYTES = 2**18
"""Bodies up to this size never queue behind larger ones."""


class BodyReader:
    def __init__(self) -> None:
        self._light, self._heavy = Lane("tokenize", 5), Lane("tokenize-long", 2)
        self._compiling = Lane("compile", 5)
        """Threads of their own, so that slow grammars hold up no request that has none."""
        self._receiving = asyncio.Lock()
        """Long bodies pass it one chunk at a time, so a turn of the loop does not read them all."""

    async def read(
        self,
        request: Request,
        prepare: Callable[[Json], _T],
        needs_grammar: Callable[[Json], bool] | None = None,
        fetch: Callable[[Json], Awaitable[int]] | None = None,
        *,
        keeps_fields: bool = False,
    ) -> _T:
        """Return `prepare` of the body's fields. It may run on another thread.

        `fetch` first gets whatever the unchecked fields refer to, and returns its size in bytes.
        With `keeps_fields`, the result holds on to them, as one with a grammar does to its schemas.
        """
        claim = claim_of(request.scope)
        body = await _receive(request, claim, self._receiving)
        # A long body takes one turn for all its steps, or many would wait half prepared.
        async with contextlib.AsyncExitStack() as turn:
            heavy = False

            async def note_size(size_bytes: int) -> None:
                nonlocal heavy
                if size_bytes > _LIGHT_BYTES and not heavy:
                    await turn.enter_async_context(self._heavy.turn(claim.tenant))
                    heavy = True
                    if await request.is_disconnected():
                        raise ApiError(400, "The connection closed while its body waited.")

            if _is_compressed(request):
                # Only a long one needs a thread to tell that it is long.
                if len(body) > _LIGHT_BYTES or (plain := _inflate(body, _LIGHT_BYTES)) is None:
                    await note_size(limits.MAX_BODY_BYTES)
                    claim.hold("body", len(body) + limits.MAX_BODY_BYTES)
                    plain = await self._heavy.run(_inflate, body, limits.MAX_BODY_BYTES)
                if plain is None:
                    raise _too_large()
                body = plain
            size = len(body)
            await note_size(size)
            fields_bytes = await self._heavy.run(measure, body) if heavy else measure(body)
            claim.hold("body", _capped(claim, size + fields_bytes))
            if heavy:
                fields = await self._heavy.run(parse, body)
            elif size > _INLINE_BYTES:
                async with self._light.turn(claim.tenant):
                    fields = await self._light.run(parse, body)
            else:
                fields = parse(body)
            del body
            note_body(request.scope, fields)
            if fetch and (fetched_bytes := await fetch(fields)):
                size, fields_bytes = size + fetched_bytes, fields_bytes + 4 * fetched_bytes
                claim.hold("body", _capped(claim, fields_bytes))
                await note_size(size)

            compiles = bool(needs_grammar and needs_grammar(fields))
            if size <= _INLINE_BYTES and not compiles:
                prepared = prepare(fields)
            else:
                lane = self._heavy if heavy else self._compiling if compiles else self._light
                if not heavy:
                    await turn.enter_async_context(lane.turn(claim.tenant))
                claim.hold("body", _capped(claim, 3 * fields_bytes + _tokenizing_bytes(size)))
                prepared = await lane.run(prepare, fields)
        claim.hold("body", _capped(claim, fields_bytes) if keeps_fields or compiles else 0)
        return prepared

    async def work(self, claim: Claim, size_bytes: int, work: Callable[[], _T]) -> _T:
        """Run more of a request's preparation, which goes through this much text."""
        lane = self._heavy if size_bytes > _LIGHT_BYTES else self._light
        async with lane.turn(claim.tenant):
            claim.hold("preparing", _capped(claim, _tokenizing_bytes(size_bytes)))
            try:
                return await lane.run(work)
            finally:
                claim.hold("preparing", 0)


def _tokenizing_bytes(text_bytes: int) -> int:
    """If each byte is a token: a window in the library, a prompt's list, and a batch's tuples."""
    return (
        400 * min(text_bytes, 4 * WINDOW_CHARS)
        + 56 * min(text_bytes, limits.MAX_TOKENIZE_TOKENS)
        + 8 * min(text_bytes, limits.MAX_BATCH_TOKENS)
    )


def _capped(claim: Claim, size_bytes: int) -> int:
    """Estimates assume the worst, which must not keep a legal body out of a server with room."""
    return min(size_bytes, claim.budget.total_bytes * 2 // 5)


async def _receive(request: Request, claim: Claim, turns: asyncio.Lock) -> bytes | bytearray:
    held = int(request.headers.get("content-length", 0))
    if held > limits.MAX_BODY_BYTES:
        raise _too_large()
    claim.hold("body", held)
    body, now_s = bytearray(), asyncio.get_running_loop().time
    deadline_s = now_s() + limits.BODY_TIMEOUT_S
    try:
        async with asyncio.timeout(limits.BODY_SILENCE_S) as timeout:
            async for chunk in request.stream():
                body += chunk
                if len(body) > limits.MAX_BODY_BYTES:
                    raise _too_large()
                if len(body) > held:
                    claim.hold("body", len(body))
                if len(body) != held:
                    if len(body) > _LIGHT_BYTES:
                        async with turns:
                            await asyncio.sleep(0)
                    timeout.reschedule(min(now_s() + limits.BODY_SILENCE_S, deadline_s))
    except ClientDisconnect:
        raise ApiError(400, "The connection closed before the body ended.") from None
    except TimeoutError:
        raise ApiError(408, "The body arrived too slowly.", code="slow_body") from None
    return body


def _is_compressed(request: Request) -> bool:
    coding = request.headers.get("content-encoding", "").lower()
    if coding not in ("gzip", "x-gzip", "deflate", "", "identity"):
        message = f"The Content-Encoding {coding!r:.40} is not supported. Use gzip, or none."
        raise ApiError(415, message, code="unsupported_encoding")
    return coding not in ("", "identity")


def _inflate(packed: bytes | bytearray, most_bytes: int) -> bytes | None:
    """None if there are more than `most_bytes`, which is all that it ever holds."""
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # With gzip's header, or with zlib's.
    try:
        body = inflater.decompress(packed, most_bytes + 1)
    except zlib.error as error:
        raise ApiError(400, f"The body does not match its Content-Encoding: {error}") from None
    if len(body) > most_bytes:
        return None
    if not inflater.eof or inflater.unused_data:
        raise ApiError(400, "The compressed body is cut short, or has bytes after its end.")
    return body


def _too_large() -> ApiError:
    message = f"The body is over {limits.MAX_BODY_BYTES} bytes."
    return ApiError(413, message, code="request_too_large")
