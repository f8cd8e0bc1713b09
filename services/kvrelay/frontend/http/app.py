"""The routes."""

import time
from functools import cache, partial

import msgspec
from fastapi import Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from kvrelay.frontend.dialects import DIALECTS, messages
from kvrelay.frontend.dialects.base import Dialect
from kvrelay.frontend.dialects.chat import ConversationBody
from kvrelay.frontend.dispatch.cluster import Cluster
from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.http import openapi, page, pools, responses, sessions, tokenizing, workers
from kvrelay.frontend.http.access import Keys
from kvrelay.frontend.http.body import BodyReader
from kvrelay.frontend.http.claims import Claims
from kvrelay.frontend.http.generate import GenerationResponse
from kvrelay.frontend.http.replies import bytes_response, error_response, json_response
from kvrelay.frontend.http.request_ids import RequestIds
from kvrelay.frontend.memory import MemoryBudget
from kvrelay.frontend.text.model import ServedModel
from kvrelay.runtime.settings import FrontendSettings
from kvrelay.state.records import RequestRecord
from kvrelay.state.store import Store


def create_app(
    settings: FrontendSettings, model: ServedModel, cluster: Cluster, store: Store | None = None
) -> FastAPI:
    keys = Keys(settings.tenants, settings.admin_key)
    app = FastAPI(
        openapi_url=None,
        dependencies=[Depends(keys.check)],
        exception_handlers={ApiError: _refuse, HTTPException: _no_route, Exception: _crash},
    )
    memory = MemoryBudget(settings.memory_budget_bytes)
    app.add_middleware(Claims, memory)
    app.add_middleware(RequestIds)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    bodies = BodyReader()
    created = int(time.time())

    def card(name: str) -> dict[str, object]:
        fits = min(model.context_len, cluster.longest_context() or model.context_len)
        fixed = {"object": "model", "created": created, "owned_by": "kvrelay"}
        return {"id": name, **fixed, "max_model_len": fits}

    def add_dialect(dialect: Dialect) -> None:
        parse = partial(dialect.parse, model)

        @app.post(dialect.path, openapi_extra=openapi.takes(*dialect.bodies))
        async def generate(request: Request) -> Response:
            generation, encoder = await bodies.read(request, parse, dialect.needs_grammar)
            return GenerationResponse(cluster, model.vocabulary, generation, encoder)

    for dialect in DIALECTS:
        add_dialect(dialect)

    @app.post("/v1/messages/count_tokens", openapi_extra=openapi.takes(messages.HistoryBody))
    async def count_tokens(request: Request) -> Response:
        return json_response(await bodies.read(request, partial(messages.count_tokens, model)))

    either = openapi.takes(ConversationBody, tokenizing.TokenizeBody, optional=["messages"])

    @app.post("/tokenize", openapi_extra=either)
    async def tokenize(request: Request) -> Response:
        return json_response(await bodies.read(request, partial(tokenizing.tokenize, model)))

    @app.post("/detokenize", openapi_extra=openapi.takes(tokenizing.DetokenizeBody))
    async def detokenize(request: Request) -> Response:
        return json_response(await bodies.read(request, partial(tokenizing.detokenize, model)))

    @app.get("/v1/models")
    async def list_models() -> Response:
        cards = list(map(card, model.names))
        return json_response({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Response:
        model.check_name(name)
        return json_response(card(name))

    @app.get("/v1/requests/{request_id}")
    async def show_request(request_id: str) -> Response:
        return _record_response(await cluster.describe(request_id))

    @app.delete("/v1/requests/{request_id}")
    async def abort_request(request_id: str) -> Response:
        return _record_response(await cluster.abort(request_id))

    @app.get("/version")
    async def show_version() -> Response:
        return json_response({"version": openapi.VERSION})

    describe = cache(lambda: openapi.document(app.routes))

    @app.get("/openapi.json")
    async def describe_routes() -> Response:
        return json_response(describe())

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/ready")
    async def ready() -> Response:
        if (reason := cluster.not_ready()) is not None:
            raise ApiError(503, reason, code="not_ready")
        return json_response({"status": "ready"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return bytes_response(cluster.metrics(), CONTENT_TYPE_LATEST, claimed=False)

    sessions.add_routes(app, settings, model, cluster, store, bodies)
    app.state.background = responses.add_routes(
        app, settings, model, cluster, store, bodies, memory
    )
    workers.add_routes(app, cluster)
    pools.add_routes(app, cluster, store, bodies)
    page.add_routes(app, model, cluster)
    return app


def _record_response(record: RequestRecord | None) -> Response:
    if record is None:
        message = "No request has this id, or its record has expired."
        raise ApiError(404, message, code="request_not_found")
    return json_response(msgspec.to_builtins(record))


async def _refuse(request: Request, error: ApiError) -> Response:
    return error_response(error, request.scope)


async def _no_route(request: Request, error: HTTPException) -> Response:
    message = f"{error.detail}: {request.method} {request.scope['path']:.200}"
    response = error_response(ApiError(error.status_code, message), request.scope)
    response.headers.update(error.headers or {})
    return response


async def _crash(request: Request, error: Exception) -> Response:
    """The server logs the exception and closes the connection. Its text stays out of the reply."""
    failure = ApiError(500, "The server failed unexpectedly.", code="internal_error")
    response = error_response(failure, request.scope)
    response.headers["connection"] = "close"
    return response
