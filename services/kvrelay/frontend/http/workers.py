"""The routes that list workers, and drain one."""

import asyncio
import time

from fastapi import FastAPI, Response

from kvrelay.frontend.dispatch.cluster import Cluster
from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.http.replies import json_response
from kvrelay.runtime.clock import HEARTBEAT_S

_PATIENCE_S = 10


def add_routes(app: FastAPI, cluster: Cluster) -> None:
    @app.get("/workers")
    async def list_workers() -> Response:
        return json_response({"workers": cluster.workers()})

    @app.post("/workers/{worker_id}/drain")
    async def drain_worker(worker_id: str) -> Response:
        """The order may be lost, so it is repeated until a heartbeat shows the drain."""
        deadline_s = time.monotonic() + _PATIENCE_S
        worker = cluster.worker(worker_id)
        if worker is None:
            message = f"No worker named {worker_id!r:.100} answers. `kvrelay status` lists them."
            raise ApiError(404, message, code="worker_not_found")
        while worker.status.state != "draining":
            if worker.status.state == "stuck":
                message = f"Worker {worker.id} is stuck. It takes no work, and will exit by itself."
                raise ApiError(409, message, code="worker_stuck")
            if time.monotonic() > deadline_s:
                message = f"Worker {worker.id} did not begin to drain in {_PATIENCE_S} s."
                raise ApiError(504, message, code="worker_silent")
            cluster.drain(worker)
            await asyncio.sleep(HEARTBEAT_S)
            worker = cluster.worker(worker_id) or worker
        return json_response({"id": worker.id, "state": "draining"})
