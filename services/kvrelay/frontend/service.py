"""The frontend process: start, serve, and finish the open streams on SIGTERM."""

import asyncio
import gc
import logging
import socket
import sys

import uvloop

from kvrelay.frontend.dispatch.cluster import Cluster
from kvrelay.frontend.http.app import create_app
from kvrelay.frontend.limits import CONNECTION_BYTES
from kvrelay.frontend.stored.background import Background
from kvrelay.frontend.telemetry.metrics import count_responses
from kvrelay.frontend.text.model import ServedModel
from kvrelay.runtime import tracing
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.http import HttpServer, listen
from kvrelay.runtime.process import begin, stop_signal
from kvrelay.runtime.settings import FrontendSettings
from kvrelay.state.pools import FolderScalingStore
from kvrelay.state.store import Store

log = logging.getLogger(__name__)


def serve(settings: FrontendSettings) -> None:
    own_id = begin("frontend", settings)
    if not (settings.redis_url or settings.worker_address or FolderScalingStore.inherited()):
        raise StartupError("a frontend finds its workers through --redis-url or --worker-address")
    try:
        uvloop.run(_serve(own_id, settings, listen(settings.host, settings.port)))
    finally:
        tracing.finish()


async def _serve(own_id: str, settings: FrontendSettings, listener: socket.socket) -> None:
    store = await Store.connect(settings.redis_url) if settings.redis_url else None
    model = ServedModel.load(settings)
    cluster = Cluster(own_id, settings, model.tokenizer_digest, store)
    app = create_app(settings, model, cluster, store)
    connections = settings.memory_budget_bytes // CONNECTION_BYTES
    server = HttpServer(count_responses(app, cluster.stats), listener, connections)
    responses: Background = app.state.background
    shared = store is not None and settings.response_store_mb > 0
    stop = stop_signal()
    gc.freeze()
    # Each open stream holds a few young objects. Below this, many streams mean many collections.
    gc.set_threshold(50_000)
    # Beside a thread that prepares a body, the loop waits this long after each system call.
    sys.setswitchinterval(0.0002)
    async with asyncio.TaskGroup() as tasks:
        background = tasks.create_task(cluster.run())
        serving = tasks.create_task(server.run())
        log.info("serving %s on port %d", model.name, server.port)
        responses.take_over(enabled=shared)
        await stop.wait()
        responses.take_over(enabled=False)
        server.finish()
        await asyncio.wait([serving], timeout=settings.drain_timeout_s)
        if shared:
            await responses.hand_back()
        cluster.abort_all("the frontend is shutting down")
        await asyncio.wait([serving], timeout=1)
        # What is left follows background responses. A broken stream sends its client elsewhere.
        server.hang_up()
        await asyncio.wait([serving], timeout=1)
        serving.cancel()
        background.cancel()
