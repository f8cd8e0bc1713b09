"""A frontend's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge

from kvrelay.frontend.dispatcher import Dispatcher
from kvrelay.frontend.job import Job
from kvrelay.runtime.metrics import Tally
from kvrelay.transport.channel import Channel


class FrontendMetrics:
    def __init__(self, dispatcher: Dispatcher, channel: Channel) -> None:
        self.registry = registry = CollectorRegistry()
        self._requests = Counter(
            "kvrelay_requests", "Ended requests. A batch is one.", ["state"], registry=registry
        )
        self._subrequests = Counter(
            "kvrelay_subrequests", "Ended sub-requests.", ["state"], registry=registry
        )
        pending = Gauge("kvrelay_pending_choices", "Choices being answered.", registry=registry)
        pending.set_function(lambda: dispatcher.pending)
        registry.register(Tally("kvrelay_retries", "Rooms retried.", "cause", dispatcher.retries))
        registry.register(channel.dropped_metric())

    def count(self, job: Job) -> None:
        self._requests.labels(job.outcome).inc()
        for subrequest in job.subrequests:
            self._subrequests.labels(subrequest.outcome).inc()
