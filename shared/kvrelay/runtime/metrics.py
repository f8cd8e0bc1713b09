"""Exports the counts that pure code keeps."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector


@dataclass(eq=False)
class Tally(Collector):
    """A counter with one label, read from a live mapping."""

    name: str
    documentation: str
    label: str
    counts: Mapping[str, int]

    def collect(self) -> Iterator[CounterMetricFamily]:
        family = CounterMetricFamily(self.name, self.documentation, labels=[self.label])
        for value, count in self.counts.items():
            family.add_metric([value], count)
        yield family
