"""The routes of the Responses API."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Annotated, Literal

import msgspec
from fastapi import FastAPI, Request, Response
from msgspec import Meta, Struct
from starlette.types import Scope, Send

from kvrelay.frontend.dialects.responses import body, items
from kvrelay.frontend.dialects.responses.body import Asked
from kvrelay.frontend.dialects.responses.encoder import (
    ResponseEncoder,
    response_json,
    running_state,
)
from kvrelay.frontend.dispatch.cluster import Cluster
from kvrelay.frontend.errors import invalid
from kvrelay.frontend.fields import Json, parse_query
from kvrelay.frontend.generation import Update
from kvrelay.frontend.http import openapi
from kvrelay.frontend.http.access import owner_of, tenant_of
from kvrelay.frontend.http.body import BodyReader
from kvrelay.frontend.http.claims import claim_of
from kvrelay.frontend.http.generate import (
    Deferred,
    GenerationResponse,
    start_stream,
)
from kvrelay.frontend.http.replies import bytes_response, json_response, send_response
from kvrelay.frontend.memory import MemoryBudget
from kvrelay.frontend.sessions.context import vocabulary_digest
from kvrelay.frontend.stored.background import Background, not_background
from kvrelay.frontend.stored.log import Ending, Head
from kvrelay.frontend.stored.shelf import Fetched, Shelf, Stored, head_of, name_of, not_found
from kvrelay.frontend.text.answer import Answer
from kvrelay.frontend.text.model import ServedModel
from kvrelay.frontend.text.vocabulary import Vocabulary
from kvrelay.runtime.settings import FrontendSettings
from kvrelay.state.response_tables import LocalResponses, RedisResponses
from kvrelay.state.responses import ResponseTable
from kvrelay.state.store import Store

_STORES_NONE = "this server stores no responses (--response-store-mb 0)"


class _ShowQuery(Struct):
    stream: bool = False
    starting_after: Annotated[int, Meta(ge=-1)] = -1


class _ListQuery(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


def add_routes(
    app: FastAPI,
    settings: FrontendSettings,
    model: ServedModel,
    cluster: Cluster,
    store: Store | None,
    bodies: BodyReader,
    memory: MemoryBudget,
) -> Background:
    ttl_s, budget_bytes = settings.response_ttl_s, settings.response_store_mb * 2**20
    table: ResponseTable = LocalResponses(ttl_s, budget_bytes)
    if store and budget_bytes:
        table = RedisResponses(store, ttl_s, budget_bytes)
    shelf, vocabulary = Shelf(table), model.vocabulary
    digest = vocabulary_digest(vocabulary.token_bytes)
    background = Background(table, cluster, vocabulary, digest, settings.max_pending, memory)

    @app.post("/v1/responses", openapi_extra=openapi.takes(body.ResponseBody))
    async def create_response(request: Request) -> Response:
        owner, fetched = owner_of(request), Fetched(None, [], [])

        async def fetch(fields: Json) -> int:
            nonlocal fetched
            for name in () if budget_bytes else ("background", "previous_response_id"):
                if fields.get(name):
                    raise invalid(name, _STORES_NONE, "unsupported_parameter")
            fetched = await shelf.fetch(owner, fields)
            return fetched.size_bytes

        def prepare(fields: Json) -> tuple[Asked, Head | None]:
            asked = body.parse(model, fields, fetched.open())
            return asked, head_of(asked) if asked.store and budget_bytes else None

        asked, head = await bodies.read(
            request, prepare, body.needs_grammar, fetch, keeps_fields=True
        )
        name = _name(request, asked.id)
        if head and asked.background:
            traceparent = request.headers.get("traceparent", "")
            return Deferred(partial(start, name, asked, head, traceparent))
        return _ForegroundResponse(cluster, vocabulary, asked, shelf, name, head)

    async def start(
        name: str, asked: Asked, head: Head, traceparent: str, scope: Scope, send: Send
    ) -> None:
        generation = asked.generation.of_tenant(tenant_of(scope))
        await background.start(claim_of(scope), name, head, generation, asked.style, traceparent)
        if asked.stream:
            await stream(name, asked.id, -1, scope, send)
        else:
            queued = response_json(asked.fields, running_state("queued"))
            await send_response(_json(queued, asked.id), send)

    async def stream(name: str, response_id: str, after: int, scope: Scope, send: Send) -> None:
        async with contextlib.aclosing(background.events(name, after, claim_of(scope))) as events:
            await _send_events(response_id, events, send)

    @app.get("/v1/responses/{response_id}")
    async def show_response(response_id: str, request: Request) -> Response:
        name, query = _name(request, response_id), parse_query(request.query_params, _ShowQuery)
        if query.stream:
            return Deferred(partial(stream, name, response_id, query.starting_after))
        return _json((await shelf.read(name)).json(), response_id)

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str, request: Request) -> Response:
        await shelf.delete(_name(request, response_id))
        return json_response({"id": response_id, "object": "response", "deleted": True})

    @app.post("/v1/responses/{response_id}/cancel")
    async def cancel_response(response_id: str, request: Request) -> Response:
        name = _name(request, response_id)
        stored = await shelf.read(name)
        if stored.head.plan is None:
            raise not_background(None)
        if not stored.ended:
            await background.cancel(name)
            stored = await shelf.read(name)
        return _json(stored.json(), response_id)

    @app.get("/v1/responses/{response_id}/input_items")
    async def list_input_items(response_id: str, request: Request) -> Response:
        query = parse_query(request.query_params, _ListQuery)
        stored = await shelf.read(_name(request, response_id))
        return _json(await asyncio.to_thread(_page, stored, query), response_id)

    return background


class _ForegroundResponse(GenerationResponse):
    """Stores the response before its client sees it end, so that the next turn finds it."""

    _encoder: ResponseEncoder

    def __init__(
        self,
        cluster: Cluster,
        vocabulary: Vocabulary,
        asked: Asked,
        shelf: Shelf,
        name: str,
        head: Head | None,
    ) -> None:
        """Without `head`, nothing is stored."""
        encoder = ResponseEncoder(
            asked.id, asked.fields, asked.style, vocabulary, stream=asked.stream, store=bool(head)
        )
        super().__init__(cluster, vocabulary, asked.generation, encoder)
        self._fixed, self._shelf, self._name, self._head = asked.fields, shelf, name, head

    async def _whole(self, answer: Answer, updates: Sequence[Update], entries: int) -> bytes:
        await self._events(updates, entries, answer.usage)  # There are none, but the output grows.
        return response_json(self._fixed, await self._stored_state(answer))

    async def _last_events(self, answer: Answer) -> bytes:
        return self._encoder.last_event(await self._stored_state(answer))

    async def _stored_state(self, answer: Answer) -> Json:
        state = self._encoder.final_state(answer.error, answer.usage)
        if self._head and not await self._shelf.save(self._name, self._head, Ending(fields=state)):
            state["store"] = False
        return state


async def _send_events(response_id: str, events: AsyncIterator[bytes], send: Send) -> None:
    first = await anext(events)  # Until then, an error can still be a status.
    await start_stream(response_id, send)
    await send({"type": "http.response.body", "body": first, "more_body": True})
    async for data in events:
        if data:
            await send({"type": "http.response.body", "body": data, "more_body": True})
    await send({"type": "http.response.body", "body": b""})


def _page(stored: Stored, query: _ListQuery) -> bytes:
    held = stored.input()[:: 1 if query.order == "asc" else -1]
    if query.after is not None:
        # From the last with the id, so that paging ends even if a client has used one twice.
        places = {item.id: place for place, item in enumerate(held)}
        if query.after not in places:
            raise invalid("after", "no input item has this id")
        held = held[places[query.after] + 1 :]
    data = [items.listed(item) for item in held[: query.limit]]
    ids = {"first_id": data[0]["id"] if data else "", "last_id": data[-1]["id"] if data else ""}
    page = {"object": "list", "data": data, "has_more": len(held) > len(data)}
    return msgspec.json.encode(page | ids)


def _name(request: Request, response_id: str) -> str:
    if (name := name_of(owner_of(request), response_id)) is None:
        raise not_found()
    return name


def _json(content: bytes, response_id: str) -> Response:
    return bytes_response(content, "application/json", request_id=response_id)
