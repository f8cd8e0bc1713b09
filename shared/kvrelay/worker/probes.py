"""A worker's HTTP side: /health, /ready and /metrics."""

from collections.abc import Iterator
from typing import get_args

from msgspec.structs import asdict
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from kvrelay.protocol.messages import HostCache, Load, Work, WorkerState, takes_work
from kvrelay.runtime.metrics import counters, gauges, histogram, histograms, new_registry
from kvrelay.transport.channel import Channel
from kvrelay.worker.core import WorkerCore
from kvrelay.worker.observer import Observer
from kvrelay.worker.role import ReturnOutcome, Traffic


class _WorkerMetrics(Collector):
    def __init__(self, core: WorkerCore, observer: Observer) -> None:
        self._core = core
        self._observer = observer

    def collect(self) -> Iterator[Metric]:
        load = self._core.load()
        yield from self._queues(load)
        yield from self._work(load.work)
        yield from self._kv(load)
        yield from self._returns(self._core.traffic)
        yield from self._host_tier(load.host_cache)

    def _queues(self, load: Load) -> Iterator[Metric]:
        states = [([state], state == self._core.state) for state in get_args(WorkerState)]
        yield gauges("kvrelay_worker_state", "1 for the worker's state.", ["state"], states)
        yield GaugeMetricFamily("kvrelay_running", "Sequences that hold blocks.", load.running)
        yield GaugeMetricFamily("kvrelay_waiting", "Sequences that wait for blocks.", load.waiting)
        yield GaugeMetricFamily(
            "kvrelay_queued_tokens", "Prompt tokens to compute.", load.queued_tokens
        )
        stages, closed = self._observer.stages, self._observer.closed
        yield histograms("kvrelay_stage_seconds", "A room's time in a stage.", "stage", stages)
        outcomes = ("ended", "error", "lost", "declined")
        yield counters("kvrelay_rooms_closed", "Rooms closed here.", "outcome", closed, outcomes)

    def _work(self, work: Work) -> Iterator[Metric]:
        yield CounterMetricFamily("kvrelay_busy_seconds", "Time spent in steps.", work.busy_s)
        yield CounterMetricFamily("kvrelay_steps", "Steps of the model.", work.steps)
        yield CounterMetricFamily(
            "kvrelay_computed_tokens", "Rows of all steps.", work.computed_tokens
        )
        yield CounterMetricFamily(
            "kvrelay_admitted_tokens", "Prompt tokens taken on.", work.prompt_tokens
        )
        yield CounterMetricFamily(
            "kvrelay_cache_hit_tokens", "Those found in the cache.", work.cached_tokens
        )
        drafts = {"accepted": work.accepted_drafts, "rejected": work.rejected_drafts}
        yield counters("kvrelay_draft_tokens", "Guessed tokens.", "outcome", drafts)
        preemptions = self._core.scheduler.preemptions
        yield CounterMetricFamily("kvrelay_preemptions", "Sequences preempted.", preemptions)

    def _kv(self, load: Load) -> Iterator[Metric]:
        blocks = [([state], count) for state, count in asdict(load.blocks).items()]
        yield gauges("kvrelay_kv_blocks", "KV blocks.", ["state"], blocks)
        moved, reused = load.kv_bytes_sent + load.kv_bytes_received, self._observer.reused_bytes
        yield CounterMetricFamily("kvrelay_kv_transfer_bytes", "KV sent or received.", moved)
        yield CounterMetricFamily(
            "kvrelay_kv_reused_bytes", "KV that decode had, and did not ask for.", reused
        )
        yield histogram("kvrelay_kv_write_seconds", "One NIXL write.", self._observer.writes)
        labels = ["peer", "transport"]
        links = {(link.peer_id, link.transport): link.bytes_per_s for link in load.links}
        yield gauges("kvrelay_kv_link", "1 for each data path.", labels, ((k, 1) for k in links))
        speeds = ((key, speed) for key, speed in links.items() if speed is not None)
        yield gauges("kvrelay_kv_link_bytes_per_second", "As measured.", labels, speeds)

    def _returns(self, traffic: Traffic) -> Iterator[Metric]:
        size = traffic.blocks_returned * self._core.info.block_bytes
        yield CounterMetricFamily("kvrelay_kv_returned_bytes", "KV from decode to prefill.", size)
        if self._core.info.role == "prefill":
            tokens, outcomes = traffic.tokens_returned, get_args(ReturnOutcome)
            yield CounterMetricFamily("kvrelay_returned_tokens", "Tokens of that KV.", tokens)
            yield counters("kvrelay_returns", "Returns.", "outcome", traffic.returns, outcomes)

    def _host_tier(self, tier: HostCache) -> Iterator[Metric]:
        slots = [([state], getattr(tier, state)) for state in ("total", "held", "cached")]
        yield gauges("kvrelay_host_cache_blocks", "The host tier's slots.", ["state"], slots)
        copied = {"stored": tier.stored, "loaded": tier.loaded}
        yield counters(
            "kvrelay_host_cache_copies", "Blocks that went there or back.", "way", copied, ()
        )


def probe_app(core: WorkerCore, channel: Channel, observer: Observer) -> Starlette:
    registry = new_registry(core.info.peer.id, device=observer.device)
    registry.register(_WorkerMetrics(core, observer))
    registry.register(channel.dropped_metric())

    async def health(request: Request) -> Response:
        return JSONResponse({"state": core.state}, 503 if core.state == "stuck" else 200)

    async def ready(request: Request) -> Response:
        return JSONResponse({"state": core.state}, 200 if takes_work(core.state) else 503)

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return Starlette(
        routes=[Route("/health", health), Route("/ready", ready), Route("/metrics", metrics)]
    )
