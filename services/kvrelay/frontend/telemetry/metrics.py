"""A frontend's Prometheus metrics."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvrelay.frontend.dispatch.dispatcher import Dispatcher
from kvrelay.frontend.dispatch.routing import Path
from kvrelay.frontend.telemetry.pressure import Bottleneck, Pressure
from kvrelay.protocol.messages import ROLES, WorkerState
from kvrelay.runtime.metrics import Durations, counters, gauges, histogram, histograms
from kvrelay.state.records import FINAL_STATES, State

OPEN_STATES = tuple(state for state in get_args(State) if state not in FINAL_STATES)
_OUTCOMES = sorted(FINAL_STATES)
_USUAL_ERRORS = ("overloaded", "no_workers", "attempts_exhausted", "generation_failed")


@dataclass(slots=True)
class FrontendStats:
    """What a frontend has counted since it started."""

    requests: Counter[str] = field(default_factory=Counter)
    subrequests: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)
    responses: Counter[tuple[str, int]] = field(default_factory=Counter)
    """By route and status."""
    rooms: Counter[str] = field(default_factory=Counter)
    """The open ones, by state."""
    takeovers: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    first_tokens: int = 0
    """Choices' first tokens. All later tokens are counted by `token_gap`."""
    first_token: Durations = field(default_factory=Durations)
    subrequest_first_token: Durations = field(default_factory=Durations)
    token_gap: Durations = field(default_factory=Durations)
    whole_request: Durations = field(default_factory=Durations)
    in_state: dict[str, Durations] = field(
        default_factory=lambda: {state: Durations() for state in OPEN_STATES}
    )

    @property
    def generated_tokens(self) -> int:
        return self.first_tokens + sum(self.token_gap.counts)


@dataclass(eq=False)
class FrontendMetrics(Collector):
    stats: FrontendStats
    dispatcher: Dispatcher
    pressure: Pressure
    redis: Callable[[], tuple[bool, bool]] | None
    """Whether it answers, and whether it is full. None where there is no Redis."""

    def collect(self) -> Iterator[Metric]:
        yield from self._counts(self.stats)
        yield from self._times(self.stats)
        yield from self._cluster()
        yield from self._tenants()

    def _tenants(self) -> Iterator[Metric]:
        admission = self.dispatcher.admission
        for name, text in (
            ("prompt_tokens", "A tenant's prompt tokens."),
            ("generated_tokens", "A tenant's new tokens."),
            ("refusals", "Requests over a tenant's own limits."),
        ):
            counts = {tenant: getattr(each, name) for tenant, each in admission.accounts.items()}
            yield counters(f"kvrelay_tenant_{name}", text, "tenant", counts, ())
        pending = [([tenant], admission.pending_of(tenant)) for tenant in admission.accounts]
        yield gauges("kvrelay_tenant_pending_choices", "Being answered.", ["tenant"], pending)

    def _counts(self, stats: FrontendStats) -> Iterator[Metric]:
        yield counters(
            "kvrelay_requests",
            "Ended requests. A batch is one.",
            "state",
            stats.requests,
            _OUTCOMES,
        )
        yield counters(
            "kvrelay_subrequests", "Ended sub-requests.", "state", stats.subrequests, _OUTCOMES
        )
        yield counters(
            "kvrelay_errors", "Requests refused or failed.", "code", stats.errors, _USUAL_ERRORS
        )
        retries = self.dispatcher.retry_counts
        yield counters("kvrelay_retries", "Rooms retried.", "cause", retries, ("lost", "moved"))
        yield CounterMetricFamily("kvrelay_takeovers", "Responses taken over.", stats.takeovers)
        paths = (*get_args(Path), "rerouted")
        yield counters("kvrelay_paths", "Rooms placed.", "path", self.dispatcher.path_counts, paths)
        responses = CounterMetricFamily(
            "kvrelay_http_responses", "Responses begun.", labels=["route", "status"]
        )
        for (route, status), count in stats.responses.items():
            responses.add_metric([route, str(status)], count)
        yield responses
        yield CounterMetricFamily("kvrelay_prompt_tokens", "Prompt tokens.", stats.prompt_tokens)
        yield CounterMetricFamily(
            "kvrelay_cached_tokens", "Those not computed.", stats.cached_tokens
        )
        yield CounterMetricFamily("kvrelay_generated_tokens", "New tokens.", stats.generated_tokens)

    def _times(self, stats: FrontendStats) -> Iterator[Metric]:
        yield histogram(
            "kvrelay_request_first_token_seconds",
            "Time to a request's first token. A batch is one.",
            stats.first_token,
        )
        yield histogram(
            "kvrelay_subrequest_first_token_seconds",
            "Time to each prompt's first token.",
            stats.subrequest_first_token,
        )
        yield histogram("kvrelay_token_gap_seconds", "Between a choice's tokens.", stats.token_gap)
        yield histogram("kvrelay_request_seconds", "A whole answer.", stats.whole_request)
        yield histograms("kvrelay_state_seconds", "A room's time in one.", "state", stats.in_state)

    def _cluster(self) -> Iterator[Metric]:
        roster, pending = self.dispatcher.roster, self.dispatcher.admission.pending
        yield GaugeMetricFamily("kvrelay_pending_choices", "Choices being answered.", pending)
        rooms = [([state], self.stats.rooms[state]) for state in OPEN_STATES]
        yield gauges("kvrelay_rooms", "Open rooms.", ["state"], rooms)
        states = (*get_args(WorkerState), "incompatible")
        workers = Counter({(role, state): 0 for role in ROLES for state in states})
        workers.update((worker.info.role, worker.state) for worker in roster.workers.values())
        yield gauges("kvrelay_workers", "Workers that answer.", ["role", "state"], workers.items())
        yield GaugeMetricFamily("kvrelay_ready", "1 if /ready is 200.", roster.shortage() is None)
        slowest = self.pressure.bottlenecks()
        parts = [([part], part in slowest) for part in get_args(Bottleneck)]
        yield gauges("kvrelay_bottleneck", "1 for a part that holds requests up.", ["part"], parts)
        infos = [worker.info for worker in roster.workers.values() if worker.compatible]
        models = Counter((i.model or "", i.revision or "", i.fingerprint) for i in infos)
        labels = ["model", "revision", "fingerprint"]
        yield gauges("kvrelay_model_workers", "Workers by their weights.", labels, models.items())
        if self.redis:
            up, full = self.redis()
            yield GaugeMetricFamily("kvrelay_redis_up", "1 if Redis answers.", up)
            yield GaugeMetricFamily("kvrelay_redis_full", "1 if it takes no new session.", full)


def count_responses(app: ASGIApp, stats: FrontendStats) -> ASGIApp:
    async def counting(scope: Scope, receive: Receive, send: Send) -> None:
        def count_and_send(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                # The route's pattern: paths are the client's to choose, and so without bound.
                route = getattr(scope.get("route"), "path", "other")
                stats.responses[route, message["status"]] += 1
            return send(message)

        await app(scope, receive, count_and_send)

    return counting
