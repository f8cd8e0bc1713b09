"""One job's time in the cluster, from submit to release.

Both happen inside the response's own ASGI call, so there is no way to do one without the other.
"""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvrelay.frontend.api import limits
from kvrelay.frontend.api.answer import Answer, Piece
from kvrelay.frontend.api.responses import bytes_response, error_response
from kvrelay.frontend.api.shapes import Shape
from kvrelay.frontend.dispatch.cluster import Cluster
from kvrelay.frontend.dispatch.prompt import Listener
from kvrelay.frontend.errors import ApiError
from kvrelay.runtime.http import WRITE_SOON

_INLINE_ENTRIES = 2048
"""A few milliseconds of encoding. More goes to a thread, so that other streams keep flowing."""


class Exchange(Response):
    def __init__(self, cluster: Cluster, shape: Shape) -> None:
        super().__init__()
        self._cluster = cluster
        self._shape = shape

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await while_connected(receive, self.serve(scope, send))

    async def serve(self, scope: Scope, send: Send) -> None:
        request_id, job = self._shape.request_id, self._shape.job
        traceparent = Headers(scope=scope).get("traceparent", "")
        # Until generation ends the cluster keeps the deadline. After that nothing else would
        # release the answer of a client that has stopped reading.
        patience = asyncio.timeout(None)
        listening = True

        def start_waiting_for_reader() -> None:
            if listening:
                patience.reschedule(asyncio.get_running_loop().time() + limits.READ_TIMEOUT_S)

        answer = Answer(job, self._shape.vocabulary, start_waiting_for_reader)
        with contextlib.suppress(TimeoutError):
            async with patience:
                try:
                    await self._submit(answer, traceparent)
                    if job.stream:
                        await self._stream(answer, send, scope.get(WRITE_SOON))
                    else:
                        await self._send_whole(answer, send)
                except ApiError as error:
                    await send_response(error_response(error, request_id), send)
                finally:
                    listening = False
                    self._cluster.release(request_id)

    async def _submit(self, listener: Listener, traceparent: str) -> None:
        shape = self._shape
        await self._cluster.submit(shape.request_id, shape.job.prompts, listener, traceparent)

    async def _commit(self) -> None:
        """Runs once generation has succeeded, before the client learns so. May raise ApiError."""

    async def _send_whole(self, answer: Answer, send: Send) -> None:
        pieces, entries = await answer.take()
        if answer.error is not None:
            raise answer.error
        await self._commit()
        body = await _encode(self._shape.whole, pieces, entries, answer)
        response = bytes_response(body, "application/json", request_id=self._shape.request_id)
        await send_response(response, send)

    async def _stream(
        self, answer: Answer, send: Send, write_soon: Callable[[bytes], bool] | None
    ) -> None:
        event = self._shape.event

        def pass_on(piece: Piece) -> bool:
            try:
                return write_soon is not None and write_soon(event(piece, answer))
            except Exception:
                return False  # It is encoded again below, where a fault ends only this stream.

        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
            (b"x-request-id", self._shape.request_id.encode()),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        body, ended = self._shape.opening(answer), False
        while not ended:
            if body:
                await send({"type": "http.response.body", "body": body, "more_body": True})
            pieces, entries = await answer.take(pass_on)
            ended = answer.ended  # Read before the next await, during which more may arrive.
            if ended and answer.error is None:
                try:
                    await self._commit()
                except ApiError as error:
                    answer.error = error
                    pieces = [piece for piece in pieces if piece.finish is None]
            body = await _encode(self._shape.events, pieces, entries, answer)
        await send({"type": "http.response.body", "body": body + self._shape.closing(answer)})


async def while_connected(receive: Receive, work: Coroutine[Any, Any, None]) -> None:
    """Run `work`, and cancel it if the client leaves."""
    async with asyncio.TaskGroup() as tasks:
        serving = tasks.create_task(work)
        watching = tasks.create_task(_disconnect(receive))
        serving.add_done_callback(lambda _: watching.cancel())
        watching.add_done_callback(lambda _: serving.cancel())


async def _encode(
    encoder: Callable[[Sequence[Piece], Answer], bytes],
    pieces: Sequence[Piece],
    entries: int,
    answer: Answer,
) -> bytes:
    if entries <= _INLINE_ENTRIES:
        return encoder(pieces, answer)
    return await asyncio.to_thread(encoder, pieces, answer)


async def send_response(response: Response, send: Send) -> None:
    status, headers = response.status_code, response.raw_headers
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    # A send waits until earlier ones have drained, so the job is released only after that.
    await send({"type": "http.response.body", "body": b""})


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
