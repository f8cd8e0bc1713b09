"""What was measured, and its JSON file."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import msgspec

from kvrelay.bench.settings import WORKLOAD_NAMES
from kvrelay.bench.summary import Figures, known, median
from kvrelay.runtime.errors import StartupError


class Trial(msgspec.Struct):
    """One rate in a search for goodput."""

    rate_req_s: float
    passed: bool
    sent: int
    misses: dict[str, int]
    """By kind: ttft, pause or error."""
    most_open: int
    """The most requests that were open at once."""
    duration_s: float
    latencies: Figures


class Turn(msgspec.Struct):
    """One request of an agent's loop."""

    prompt_tokens: int
    cached_tokens: int | None
    output_tokens: int
    ttft_ms: float


class Run(msgspec.Struct):
    """One workload on one server, once."""

    workload: str
    shape: str
    """The load, in words. Only runs of one shape are comparable."""
    started: str
    figures: Figures = {}
    """The workload's own."""
    summary: Figures = {}
    requests: int = 0
    errors: dict[str, int] = {}
    """How many requests failed, by cause."""
    trials: list[Trial] = []
    turns: list[Turn] = []
    answers: dict[str, str] = {}
    """The text that each chat request got, by a digest of the request."""
    at_least: bool = False
    """The search for goodput met no failing rate."""
    notes: list[str] = []
    interrupted: bool = False


class Server(msgspec.Struct):
    label: str
    url: str
    model: str
    runs: list[Run] = []


@dataclass(frozen=True, slots=True)
class Series:
    """One server's runs of one shape. An interrupted run counts only if there is no other."""

    runs: list[Run]

    def values(self, name: str) -> list[float]:
        runs = [run for run in self.runs if not run.interrupted] or self.runs
        return [both[name] for run in runs if name in (both := run.figures | run.summary)]

    def medians(self) -> Figures:
        names = dict.fromkeys(name for run in self.runs for name in run.figures | run.summary)
        return known({name: median(self.values(name)) for name in names})

    @property
    def errors(self) -> Counter[str]:
        return sum((Counter(run.errors) for run in self.runs), Counter())

    @property
    def at_least(self) -> bool:
        return any(run.at_least for run in self.runs)


class Results(msgspec.Struct):
    format: Literal[1]
    servers: list[Server]

    @classmethod
    def of_files(cls, paths: Iterable[str]) -> Self:
        results = cls(format=1, servers=[])
        for path in paths:
            results._load(path)
        return results

    def server(self, label: str, url: str, model: str) -> Server:
        """The one with this label, which is added if there is none."""
        if not any(server.label == label for server in self.servers):
            self.servers.append(Server(label, url, model))
        return next(server for server in self.servers if server.label == label)

    def _load(self, path: str) -> None:
        """Add a file's runs to those of the same labels. A run that is here already is skipped."""
        try:
            text = Path(path).expanduser().read_text(encoding="utf-8-sig")
            saved = msgspec.json.decode(text, type=Results)
        except OSError as error:
            raise StartupError(f"cannot read {path}: {error.strerror}") from None
        except (msgspec.DecodeError, UnicodeError) as error:
            raise StartupError(f"{path} was not written by kvrelay bench: {error}") from None
        for each in saved.servers:
            runs = self.server(each.label, each.url, each.model).runs
            runs += [run for run in each.runs if run not in runs]

    def comparisons(self) -> dict[tuple[str, str], dict[str, Series]]:
        """For each workload and shape, the series of each label that has one."""
        found: dict[tuple[str, str], dict[str, Series]] = {}
        for server in self.servers:
            for run in server.runs:
                by_label = found.setdefault((run.workload, run.shape), {})
                by_label.setdefault(server.label, Series([])).runs.append(run)
        order = {name: place for place, name in enumerate(WORKLOAD_NAMES)}
        return dict(sorted(found.items(), key=lambda item: order.get(item[0][0], len(order))))

    def to_json(self) -> str:
        """With the medians, which are for readers: loading works them out again."""
        medians = [
            {"label": label, "workload": workload, "shape": shape, "figures": series.medians()}
            for (workload, shape), by_label in self.comparisons().items()
            for label, series in by_label.items()
        ]
        fields = {"format": self.format, "medians": medians, "servers": self.servers}
        return msgspec.json.format(msgspec.json.encode(fields)).decode() + "\n"
