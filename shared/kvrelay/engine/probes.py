"""A worker's HTTP side: /health, /ready and /metrics."""

from collections.abc import Iterator

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from kvrelay.engine.core import WorkerCore
from kvrelay.engine.observer import Observer
from kvrelay.transport.channel import Channel


class _LoadCollector(Collector):
    def __init__(self, core: WorkerCore) -> None:
        self._core = core

    def collect(self) -> Iterator[Metric]:
        load = self._core.load()
        yield GaugeMetricFamily("kvrelay_running", "Sequences that hold blocks.", load.running)
        yield GaugeMetricFamily("kvrelay_waiting", "Sequences that wait for blocks.", load.waiting)
        blocks = GaugeMetricFamily("kvrelay_kv_blocks", "KV blocks.", labels=["state"])
        for state in ("total", "held", "cached", "quarantined"):
            blocks.add_metric([state], getattr(load.blocks, state))
        yield blocks
        moved = load.kv_bytes_sent + load.kv_bytes_received
        yield CounterMetricFamily("kvrelay_kv_transfer_bytes", "KV sent or received.", moved)
        preemptions = self._core.scheduler.preemptions
        yield CounterMetricFamily("kvrelay_preemptions", "Sequences preempted.", preemptions)


def probe_app(core: WorkerCore, channel: Channel, observer: Observer) -> Starlette:
    registry = CollectorRegistry()
    registry.register(_LoadCollector(core))
    registry.register(channel.dropped_metric())

    async def health(request: Request) -> Response:
        return JSONResponse({"state": core.state}, 503 if core.state == "stuck" else 200)

    async def ready(request: Request) -> Response:
        return JSONResponse({"state": core.state}, 200 if core.state in ("ready", "full") else 503)

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return Starlette(
        routes=[Route("/health", health), Route("/ready", ready), Route("/metrics", metrics)]
    )
