"""The routes of sessions. Until a piece commits, the stored session is untouched."""

import re
from functools import partial

from fastapi import FastAPI, Request, Response
from starlette.types import Scope, Send

from kvrelay.frontend.dialects import completions
from kvrelay.frontend.dialects.base import Encoder, new_id
from kvrelay.frontend.dispatch.cluster import Cluster
from kvrelay.frontend.dispatch.prompt import Listener
from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.generation import Generation
from kvrelay.frontend.http import openapi
from kvrelay.frontend.http.body import BodyReader
from kvrelay.frontend.http.claims import claim_of
from kvrelay.frontend.http.generate import Deferred, GenerationResponse
from kvrelay.frontend.http.replies import json_response
from kvrelay.frontend.sessions import context
from kvrelay.frontend.sessions.locks import (
    SessionLock,
    SessionLocks,
    read_session,
    refused,
    storage_errors,
)
from kvrelay.frontend.text.model import ServedModel
from kvrelay.frontend.text.vocabulary import Vocabulary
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
    locks = SessionLocks(table, settings)
    digest = context.vocabulary_digest(model.vocabulary.token_bytes)

    @app.post("/v1/sessions", openapi_extra=openapi.takes(context.SessionBody))
    async def create_session(request: Request) -> Response:
        make = partial(context.new_session, model, digest)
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

    @app.post(
        "/v1/sessions/{session_id}/input", openapi_extra=openapi.takes(completions.CompletionBody)
    )
    async def add_input(session_id: str, request: Request) -> Response:
        parse = partial(context.Piece.parse, model)
        piece = await bodies.read(
            request, parse, completions.DIALECT.needs_grammar, keeps_fields=True
        )
        return Deferred(partial(serve_piece, _checked(session_id), piece))

    async def serve_piece(session_id: str, piece: context.Piece, scope: Scope, send: Send) -> None:
        with locks.take(session_id) as lock:
            session = await lock.wait()
            if session.vocabulary != digest:
                message = "The session was made for a model with another vocabulary."
                raise ApiError(409, message, code="session_incompatible")
            size_bytes = piece.size_bytes + len(session.token_ids)
            size_bytes += len(session.open_text.text) if session.open_text else 0
            extend = partial(context.extend, model, session, piece)
            extended, generation, encoder = await bodies.work(claim_of(scope), size_bytes, extend)
            response = _PieceResponse(
                cluster, model.vocabulary, generation, encoder, lock, extended
            )
            await response.serve(scope, send)


class _PieceResponse(GenerationResponse):
    """Stores the session's new context before the client sees the answer end."""

    def __init__(
        self,
        cluster: Cluster,
        vocabulary: Vocabulary,
        generation: Generation,
        encoder: Encoder,
        lock: SessionLock,
        extended: Session,
    ) -> None:
        super().__init__(cluster, vocabulary, generation, encoder)
        self._lock = lock
        self._extended = extended
        self._generated: list[int] = []

    async def _submit(self, listener: Listener, traceparent: str) -> None:
        self._lock.when_lost = partial(self._cluster.abort, self._request_id)
        try:
            await super()._submit(
                _TokenRecorder(listener, self._generated, self._lock), traceparent
            )
        except ApiError as error:
            raise self._lock.error or error from None

    async def _commit(self) -> None:
        record = await self._cluster.describe(self._request_id)
        assert record, "a request keeps its record until it is released"
        prompt, served = self._generation.prompts[0], record.subrequests[0]
        await self._lock.commit(context.conclude(self._extended, prompt, self._generated, served))


class _TokenRecorder:
    """A Listener that notes the tokens on their way to another."""

    def __init__(self, listener: Listener, generated: list[int], lock: SessionLock) -> None:
        self._listener = listener
        self._generated = generated
        self._lock = lock

    def on_prompt(self, prompt_index: int, cached_tokens: int, scores: tuple[Token, ...]) -> None:
        self._listener.on_prompt(prompt_index, cached_tokens, scores)

    def on_token(self, prompt_index: int, choice: int, token: Token, finish: Finish | None) -> bool:
        self._generated.append(token.id)
        return self._listener.on_token(prompt_index, choice, token, finish)

    def on_drafts(self, accepted: int, rejected: int) -> None:
        self._listener.on_drafts(accepted, rejected)

    def on_end(self, error: ApiError | None) -> None:
        """A piece that has lost its lock is aborted, and its client is told the cause."""
        self._listener.on_end(error and (self._lock.error or error))


def _checked(session_id: str) -> str:
    """Only an id of the form that we hand out may become part of a key in Redis."""
    if not re.fullmatch(r"sess-[0-9a-f]{32}", session_id):
        raise refused("gone")
    return session_id


def _has_body(request: Request) -> bool:
    headers = request.headers
    return "transfer-encoding" in headers or int(headers.get("content-length", 0)) > 0
