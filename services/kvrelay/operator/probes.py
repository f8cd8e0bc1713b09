"""The operator's HTTP side: /health, /ready and /metrics."""

from collections.abc import Iterator

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from kvrelay.operator.controller import Controller
from kvrelay.runtime.metrics import Tally, new_registry


class _SizeCollector(Collector):
    def __init__(self, controller: Controller) -> None:
        self._controller = controller

    def collect(self) -> Iterator[Metric]:
        controller = self._controller
        needed = {role: decision.needed for role, decision in controller.decisions.items()}
        for name, documentation, values in (
            ("desired", "What the pool is set to.", controller.sizes),
            ("needed", "What the pool's load calls for, whatever the limits.", needed),
        ):
            family = GaugeMetricFamily(
                f"kvrelay_operator_{name}_workers", documentation, labels=["pool"]
            )
            for role, value in values.items():
                if value is not None:
                    family.add_metric([role], value)
            yield family
        holding = bool(controller.problem) or None in needed.values()
        documentation = "1 while stale data, Redis or Kubernetes keeps the operator from acting."
        yield GaugeMetricFamily("kvrelay_operator_holding", documentation, int(holding))


def probe_app(controller: Controller) -> Starlette:
    registry = new_registry(controller.id)
    registry.register(_SizeCollector(controller))
    registry.register(Tally("kvrelay_operator_resizes", "Resizes.", "pool", controller.resizes))

    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def ready(request: Request) -> Response:
        problem = controller.problem if controller.ticked.is_set() else "starting"
        return JSONResponse({"status": problem or "ready"}, 503 if problem else 200)

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return Starlette(
        routes=[Route("/health", health), Route("/ready", ready), Route("/metrics", metrics)]
    )
