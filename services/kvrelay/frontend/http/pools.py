"""The routes that show and set the sizes of the pools."""

import asyncio
import secrets
import time
from typing import Annotated, Any

from fastapi import FastAPI, Request, Response
from msgspec import Meta, Struct

from kvrelay.frontend.dispatch.cluster import Cluster
from kvrelay.frontend.errors import ApiError, invalid
from kvrelay.frontend.http import openapi
from kvrelay.frontend.http.body import BodyReader
from kvrelay.frontend.http.replies import json_response
from kvrelay.protocol.messages import ROLES, takes_work
from kvrelay.state.pools import (
    ORDER_TTL_S,
    ControllerReport,
    FolderScalingStore,
    RedisScalingStore,
    ResizeOrder,
    ScalingStore,
    Sizes,
)
from kvrelay.state.store import Store, StoreError

_POLL_S = 0.05
_NO_CONTROLLER = (
    "Nothing is there to resize this cluster: it does not run under `kvrelay up`, and no "
    "`kvrelay operator` uses its Redis. Start or stop workers yourself, for instance with "
    "`kubectl scale` or `docker compose up --scale`."
)


class _SizesBody(Struct):
    """What `_sizes` accepts."""

    prefill: Annotated[int, Meta(ge=0)] | None = None
    decode: Annotated[int, Meta(ge=1)] | None = None


def add_routes(app: FastAPI, cluster: Cluster, store: Store | None, bodies: BodyReader) -> None:
    board: ScalingStore | None = (
        RedisScalingStore(store) if store else FolderScalingStore.inherited()
    )

    @app.get("/pools")
    async def show_pools() -> Response:
        try:
            return json_response(_view(cluster, await board.read() if board else None))
        except StoreError as error:
            view = _view(cluster, None)
            for pool in view["pools"].values():
                pool["reason"] = f"the desired size is unknown: {error}"
            return json_response(view)

    @app.put("/pools", openapi_extra=openapi.takes(_SizesBody))
    async def resize_pools(request: Request) -> Response:
        sizes = await bodies.read(request, _sizes)
        try:
            if board is None or await board.read() is None:
                raise ApiError(409, _NO_CONTROLLER, code="no_controller")
            return json_response(_view(cluster, await _order(board, sizes)))
        except StoreError as error:
            raise _unavailable(error) from error


def _sizes(fields: dict[str, Any]) -> Sizes:
    for name, size in fields.items():
        if name not in ROLES:
            raise invalid(name[:100], "not a pool: the pools are prefill and decode")
        least = 0 if name == "prefill" else 1
        if size is not None and (type(size) is not int or size < least):
            raise invalid(name, f"must be a whole number of workers, at least {least}")
    sizes = {role: fields[role] for role in ROLES if fields.get(role) is not None}
    if not sizes:
        raise ApiError(400, "Give a size for prefill, for decode, or for both.")
    return sizes


async def _order(board: ScalingStore, sizes: Sizes) -> ControllerReport:
    """Return once the controller has carried the order out."""
    order = ResizeOrder(f"{time.time_ns()}-{secrets.token_hex(4)}", sizes)
    await board.submit(order)
    deadline_s = time.monotonic() + ORDER_TTL_S
    while time.monotonic() < deadline_s:
        await asyncio.sleep(_POLL_S)
        if (report := await board.read()) and order.id in report.refusals:
            if refusal := report.refusals[order.id]:
                raise ApiError(409, f"Cannot resize: {refusal}.", code="resize_refused")
            return report
    await board.withdraw(order)
    message = f"The pools' controller did not answer in {ORDER_TTL_S} s. Is it still running?"
    raise ApiError(504, message, code="controller_silent")


def _view(cluster: Cluster, report: ControllerReport | None) -> dict[str, Any]:
    workers = cluster.workers()
    pools = {}
    for role in ROLES:
        states = [worker["state"] for worker in workers if worker["role"] == role]
        pool = report.pools[role] if report else None
        pools[role] = {
            "ready": sum(map(takes_work, states)),
            "draining": states.count("draining"),
            **{name: getattr(pool, name, None) for name in ("desired", "min", "max", "reason")},
        }
    return {
        "controller": report.controller if report else None,
        "mode": report.mode if report else None,
        "pools": pools,
    }


def _unavailable(error: StoreError) -> ApiError:
    message = f"The pools' sizes are out of reach: {error}"
    return ApiError(503, message, code="redis_unavailable")
