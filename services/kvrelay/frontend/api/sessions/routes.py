"""The routes of sessions. Until a piece commits, the stored session is untouched."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from functools import partial

from fastapi import FastAPI, Request, Response
from starlette.types import Receive, Scope, Send

from kvrelay.frontend.api.body import BodyReader
from kvrelay.frontend.api.exchange import Exchange, send_response, while_connected
from kvrelay.frontend.api.model import ServedModel
from kvrelay.frontend.api.responses import error_response, json_response, new_id
from kvrelay.frontend.api.sessions import context
from kvrelay.frontend.api.sessions.turns import Turn, Turns, read_session, refused, storage_errors
from kvrelay.frontend.api.shapes import CompletionShape
from kvrelay.frontend.dispatch.cluster import Cluster
from kvrelay.frontend.dispatch.prompt import Listener
from kvrelay.frontend.errors import ApiError
from kvrelay.protocol.sampling import Finish, Token
from kvrelay.runtime.settings import FrontendSettings
from kvrelay.state.sessions import (
    MAX_LOCAL_SESSIONS,
    LocalSessions,
    RedisSessions,
    Session,
    SessionTable,
)
from kvrelay.state.store import Store


def add_routes(
    app: FastAPI,
    settings: FrontendSettings,
    model: ServedModel,
    cluster: Cluster,
    store: Store | None,
    bodies: BodyReader,
) -> None:
    ttl_s = settings.session_ttl_s
    table: SessionTable = RedisSessions(store, ttl_s) if store else LocalSessions(ttl_s)
    turns = Turns(table, settings)
    vocabulary = context.vocabulary_digest(model.vocabulary.pieces)

    @app.post("/v1/sessions")
    async def create_session(request: Request) -> Response:
        make = partial(context.new_session, model, vocabulary)
        session = await bodies.read(request, make) if _has_body(request) else make({})
        session_id = new_id("sess")
        with storage_errors():
            created = await table.create(session_id, session)
        if not created:
            message = f"Without Redis a frontend holds at most {MAX_LOCAL_SESSIONS} sessions."
            raise ApiError(429, message, code="too_many_sessions")
        return json_response({"id": session_id})

    @app.get("/v1/sessions/{session_id}")
    async def show_session(session_id: str) -> Response:
        session = await read_session(table, _checked(session_id))
        return json_response({"id": session_id, "token_ids": session.token_ids})

    @app.delete("/v1/sessions/{session_id}")
    async def delete_session(session_id: str) -> Response:
        with storage_errors():
            if not await table.delete(_checked(session_id)):
                raise refused("gone")
        return json_response({"id": session_id, "deleted": True})

    @app.post("/v1/sessions/{session_id}/input")
    async def add_input(session_id: str, request: Request) -> Response:
        piece = await bodies.read(request, partial(context.Input.parse, model))
        return _Deferred(partial(serve_piece, _checked(session_id), piece))

    async def serve_piece(session_id: str, piece: context.Input, scope: Scope, send: Send) -> None:
        with turns.take(session_id, piece.size_bytes) as turn:
            session = await turn.wait()
            if session.vocabulary != vocabulary:
                message = "The session was made for a model with another vocabulary."
                raise ApiError(409, message, code="session_incompatible")
            extended, job = await asyncio.to_thread(context.extend, model, session, piece)
            shape = CompletionShape(job.fitted(cluster.max_tokens_that_fit), model)
            await _PieceExchange(cluster, shape, turn, extended).serve(scope, send)


class _Deferred(Response):
    """A response that waits before it starts, for only as long as its client does."""

    def __init__(self, serve: Callable[[Scope, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._serve = serve

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond() -> None:
            try:
                await self._serve(scope, send)
            except ApiError as error:
                await send_response(error_response(error), send)

        await while_connected(receive, respond())


class _PieceExchange(Exchange):
    def __init__(
        self, cluster: Cluster, shape: CompletionShape, turn: Turn, extended: Session
    ) -> None:
        super().__init__(cluster, shape)
        self._turn = turn
        self._extended = extended
        self._generated: list[int] = []

    async def _submit(self, listener: Listener, traceparent: str) -> None:
        self._turn.when_lost = partial(self._cluster.abort, self._shape.request_id)
        try:
            await super()._submit(_Tap(listener, self._generated, self._turn), traceparent)
        except ApiError as error:
            raise self._turn.error or error from None

    async def _commit(self) -> None:
        record = await self._cluster.describe(self._shape.request_id)
        assert record, "a request keeps its record until it is released"
        prompt, served = self._shape.job.prompts[0], record.subrequests[0]
        await self._turn.commit(context.conclude(self._extended, prompt, self._generated, served))


class _Tap:
    """A Listener that notes the tokens on their way to another."""

    def __init__(self, listener: Listener, generated: list[int], turn: Turn) -> None:
        self._listener = listener
        self._generated = generated
        self._turn = turn

    def on_prompt(self, prompt_index: int, cached_tokens: int, scores: tuple[Token, ...]) -> None:
        self._listener.on_prompt(prompt_index, cached_tokens, scores)

    def on_token(self, prompt_index: int, choice: int, token: Token, finish: Finish | None) -> bool:
        self._generated.append(token.id)
        return self._listener.on_token(prompt_index, choice, token, finish)

    def on_end(self, error: ApiError | None) -> None:
        """A piece that has lost its turn is aborted, and its client is told the cause."""
        self._listener.on_end(error and (self._turn.error or error))


def _checked(session_id: str) -> str:
    """Nothing but an id of ours becomes part of a key."""
    if not re.fullmatch(r"sess-[0-9a-f]{32}", session_id):
        raise refused("gone")
    return session_id


def _has_body(request: Request) -> bool:
    headers = request.headers
    return "transfer-encoding" in headers or int(headers.get("content-length", 0)) > 0
