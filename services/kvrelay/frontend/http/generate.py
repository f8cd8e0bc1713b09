"""A Generation's time on its connection: submit it, write its reply, and release it.

All three happen inside the response's own ASGI call, so nothing is submitted and never released.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import partial
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvrelay.frontend import limits
from kvrelay.frontend.dialects.base import Encoder
from kvrelay.frontend.dispatch.cluster import Cluster
from kvrelay.frontend.dispatch.prompt import Listener
from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.generation import Generation, Update, Usage
from kvrelay.frontend.http.access import tenant_of
from kvrelay.frontend.http.claims import claim_of
from kvrelay.frontend.http.replies import bytes_response, error_response, send_response
from kvrelay.frontend.text.answer import Answer
from kvrelay.frontend.text.vocabulary import Vocabulary
from kvrelay.runtime.http import WRITE_SOON

_INLINE_ENTRIES = 2048
"""A few milliseconds of encoding. More goes to a thread, so that other streams keep flowing."""


class GenerationResponse(Response):
    def __init__(
        self, cluster: Cluster, vocabulary: Vocabulary, generation: Generation, encoder: Encoder
    ) -> None:
        super().__init__()
        self._cluster = cluster
        self._vocabulary = vocabulary
        self._generation = generation.fitted(cluster.max_tokens_that_fit)
        self._encoder = encoder
        self._request_id = encoder.request_id
        encoder.fingerprint = partial(cluster.fingerprint, self._request_id)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await while_connected(receive, self.serve(scope, send))

    async def serve(self, scope: Scope, send: Send) -> None:
        self._generation = self._generation.of_tenant(tenant_of(scope))
        traceparent = Headers(scope=scope).get("traceparent", "")
        # Until generation ends the cluster keeps the deadline. After that nothing else would
        # release the answer of a client that has stopped reading.
        read_timeout = asyncio.timeout(None)
        released = False

        def start_read_timeout() -> None:
            if not released:
                read_timeout.reschedule(asyncio.get_running_loop().time() + limits.READ_TIMEOUT_S)

        stream = self._encoder.stream
        answer = Answer(
            self._generation, self._vocabulary, stream=stream, when_ended=start_read_timeout
        )
        with contextlib.suppress(TimeoutError):
            async with read_timeout:
                try:
                    answer.draw_on(claim_of(scope))
                    await self._submit(answer, traceparent)
                    if stream:
                        await self._send_stream(answer, send, scope.get(WRITE_SOON))
                    else:
                        await self._send_whole(answer, send)
                except ApiError as error:
                    await send_response(error_response(error, scope, self._request_id), send)
                finally:
                    released = True
                    self._cluster.release(self._request_id)

    async def _submit(self, listener: Listener, traceparent: str) -> None:
        prompts = self._generation.prompts
        await self._cluster.submit(self._request_id, prompts, listener, traceparent)

    async def _commit(self) -> None:
        """For a subclass to store its result, as a session does. May raise ApiError.

        It runs once generation has succeeded, and before the client learns so.
        """

    async def _whole(self, answer: Answer, updates: Sequence[Update], entries: int) -> bytes:
        return await _encode(self._encoder.whole, updates, entries, answer.usage)

    async def _last_events(self, answer: Answer) -> bytes:
        """Runs once the encoder has had every update of a stream."""
        return self._encoder.end(answer.error, answer.usage)

    async def _send_whole(self, answer: Answer, send: Send) -> None:
        updates, entries = await answer.take()
        if answer.error is not None:
            raise answer.error
        await self._commit()
        body = await self._whole(answer, updates, entries)
        response = bytes_response(body, "application/json", request_id=self._request_id)
        await send_response(response, send)

    async def _send_stream(
        self, answer: Answer, send: Send, write_soon: Callable[[bytes], bool] | None
    ) -> None:
        encode, usage = self._encoder.update, answer.usage
        # What became of the update that `write_now` refused. An encoder may keep state, so it must
        # not see that update a second time.
        refused: list[bytes | Exception] = []
        spoke = False
        """Whether `write_now` has sent anything since this task last woke."""

        def write_now(update: Update) -> bool:
            """Nearly every token goes out here, straight from the cluster's callback."""
            nonlocal spoke
            try:
                if not (data := encode(update, usage)):
                    return True
                if write_soon is not None and write_soon(data):
                    spoke = True
                    return True
                refused.append(data)
            except Exception as fault:  # Raised below, where it ends only this stream.
                refused.append(fault)
            return False

        await start_stream(self._request_id, send)
        body, ended = self._encoder.start(usage), False
        while not ended:
            if body:
                await send({"type": "http.response.body", "body": body, "more_body": True})
            spoke = False
            timer = asyncio.get_running_loop().call_later(limits.KEEP_ALIVE_S, answer.interrupt)
            try:
                updates, entries = await answer.take(write_now)
            finally:
                timer.cancel()
            if not (updates or spoke or answer.ended):
                body = self._encoder.keep_alive()
                continue
            ended = answer.ended  # Read before the next await, during which more may arrive.
            unsent = refused.pop() if refused else b""
            if isinstance(unsent, Exception):
                raise unsent
            if unsent:
                del updates[0]
            if ended and answer.error is None:
                try:
                    await self._commit()
                except ApiError as error:
                    answer.error = error
                    updates = [update for update in updates if not update.is_last]
            body = unsent + await self._events(updates, entries, usage)
        body += await self._last_events(answer)
        await send({"type": "http.response.body", "body": body})

    async def _events(self, updates: Sequence[Update], entries: int, usage: Usage) -> bytes:
        return await _encode(self._encode_backlog, updates, entries, usage)

    def _encode_backlog(self, updates: Sequence[Update], usage: Usage) -> bytes:
        return b"".join([self._encoder.update(update, usage) for update in updates])


class Deferred(Response):
    """A response that waits before it starts, for only as long as its client does."""

    def __init__(self, serve: Callable[[Scope, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._serve = serve

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond() -> None:
            try:
                await self._serve(scope, send)
            except ApiError as error:
                await send_response(error_response(error, scope), send)

        await while_connected(receive, respond())


async def while_connected(receive: Receive, work: Coroutine[Any, Any, None]) -> None:
    """Run `work`, and cancel it if the client leaves."""
    async with asyncio.TaskGroup() as tasks:
        serving = tasks.create_task(work)
        watching = tasks.create_task(_disconnect(receive))
        serving.add_done_callback(lambda _: watching.cancel())
        watching.add_done_callback(lambda _: serving.cancel())


async def _encode(
    encode: Callable[[Sequence[Update], Usage], bytes],
    updates: Sequence[Update],
    entries: int,
    usage: Usage,
) -> bytes:
    if entries <= _INLINE_ENTRIES:
        return encode(updates, usage)
    return await asyncio.to_thread(encode, updates, usage)


async def start_stream(request_id: str, send: Send) -> None:
    headers = [
        (b"content-type", b"text/event-stream; charset=utf-8"),
        (b"cache-control", b"no-cache"),
        (b"x-accel-buffering", b"no"),
        (b"x-request-id", request_id.encode()),
    ]
    await send({"type": "http.response.start", "status": 200, "headers": headers})


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
