"""What every service's /metrics is made of. All of it is read and written on the event loop."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from itertools import accumulate

from prometheus_client import CollectorRegistry, Info, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

BOUNDS_S = (
    *(0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075),
    *(0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0, 5.0, 7.5, 10.0),
    *(15.0, 20.0, 30.0, 60.0, 120.0, 300.0, 600.0),
)
"""The buckets of every histogram. The round values that people take as targets are among them."""


def new_registry(own_id: str, **facts: str) -> CollectorRegistry:
    """One that has the process's own metrics, and `kvrelay_info` with `facts` as labels."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    info = Info("kvrelay", "This process.", registry=registry)
    info.info({"id": own_id, "version": version("kvrelay"), **facts})
    return registry


class Durations:
    """A histogram cheap enough for every token: prometheus_client's takes two locks and a scan."""

    __slots__ = ("counts", "sum_s")

    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS_S) + 1)
        self.sum_s = 0.0

    def add(self, duration_s: float) -> None:
        self.counts[bisect_left(BOUNDS_S, duration_s)] += 1
        self.sum_s += duration_s


def quantile_s(counts: Sequence[int], share: float) -> float | None:
    """Estimated from bucket counts as Prometheus would. None if they are all zero."""
    rank, below = share * sum(counts), 0
    if not rank:
        return None
    for low_s, high_s, count in zip((0.0, *BOUNDS_S), BOUNDS_S, counts, strict=False):
        if below + count >= rank:
            return low_s + (high_s - low_s) * (rank - below) / count
        below += count
    return BOUNDS_S[-1]


def histogram(name: str, documentation: str, durations: Durations) -> HistogramMetricFamily:
    return HistogramMetricFamily(name, documentation, _buckets(durations), durations.sum_s)


def histograms(
    name: str, documentation: str, label: str, durations: Mapping[str, Durations]
) -> HistogramMetricFamily:
    family = HistogramMetricFamily(name, documentation, labels=[label])
    for value, each in durations.items():
        family.add_metric([value], _buckets(each), each.sum_s)
    return family


def _buckets(durations: Durations) -> list[tuple[str, float]]:
    bounds = map(floatToGoString, (*BOUNDS_S, float("inf")))
    return list(zip(bounds, accumulate(durations.counts), strict=True))


def gauges(
    name: str,
    documentation: str,
    labels: Sequence[str],
    rows: Iterable[tuple[Sequence[str], float]],
) -> GaugeMetricFamily:
    family = GaugeMetricFamily(name, documentation, labels=labels)
    for values, number in rows:
        family.add_metric(values, number)
    return family


def counters(
    name: str, documentation: str, label: str, counts: Mapping[str, int], usual: Iterable[str] = ()
) -> CounterMetricFamily:
    """The `usual` values show from the start: `rate` would miss the rise that creates a series."""
    family = CounterMetricFamily(name, documentation, labels=[label])
    for value, count in {**dict.fromkeys(usual, 0), **counts}.items():
        family.add_metric([value], count)
    return family


@dataclass(eq=False)
class Tally(Collector):
    """A counter with one label, read from a live mapping."""

    name: str
    documentation: str
    label: str
    counts: Mapping[str, int]
    usual: Sequence[str] = ()

    def collect(self) -> Iterator[CounterMetricFamily]:
        yield counters(self.name, self.documentation, self.label, self.counts, self.usual)
