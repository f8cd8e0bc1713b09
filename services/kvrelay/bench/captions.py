"""How the table and the plot name and write the workloads' own figures."""

from dataclasses import dataclass
from typing import Literal

from kvrelay.bench.results import Series


@dataclass(frozen=True, slots=True)
class Caption:
    title: str
    unit: Literal["tok/s", "req/s", "ms", "%", "tokens"]

    @property
    def better(self) -> str:
        return "lower" if self.unit in ("ms", "tokens") else "higher"

    @property
    def scale(self) -> float:
        return 100 if self.unit == "%" else 1


CAPTIONS = {
    "single_tok_s": Caption("stream speed", "tok/s"),
    "long_ttft_ms": Caption("TTFT", "ms"),
    "chat_tok_s": Caption("throughput", "tok/s"),
    "chat_pause_ms": Caption("longest pause", "ms"),
    "mixed_p50_gap_ms": Caption("median gap", "ms"),
    "mixed_pause_ms": Caption("longest pause", "ms"),
    "mixed_ttft_ms": Caption("long TTFT", "ms"),
    "poisson_met_share": Caption("within targets", "%"),
    "poisson_p90_ttft_ms": Caption("p90 TTFT", "ms"),
    "poisson_pause_ms": Caption("longest pause", "ms"),
    "prefix_cold_ttft_ms": Caption("cold TTFT", "ms"),
    "prefix_ttft_ms": Caption("warm TTFT", "ms"),
    "prefix_cached_share": Caption("cached", "%"),
    "trace_met_share": Caption("within targets", "%"),
    "trace_p90_ttft_ms": Caption("p90 TTFT", "ms"),
    "trace_cached_share": Caption("cached", "%"),
    "goodput_req_s": Caption("goodput", "req/s"),
    **{
        f"{workload}_{name}": caption
        for workload in ("prose", "code", "edit")
        for name, caption in (
            ("tok_s", Caption("stream speed", "tok/s")),
            ("drafted_share", Caption("drafted", "%")),
        )
    },
    "agent_ttft_ms": Caption("later turns' TTFT", "ms"),
    "agent_cached_share": Caption("cached", "%"),
    "agent_recomputed_tokens": Caption("most recomputed", "tokens"),
}


def captions_of(workload: str) -> dict[str, Caption]:
    return {name: each for name, each in CAPTIONS.items() if name.startswith(f"{workload}_")}


def number(value: float | None) -> str:
    """Three digits or more, and no exponent."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.{1 if value >= 9.995 else 2}f}"


def figure_text(series: Series, name: str, value: float | None) -> str:
    if name == "goodput_req_s" and value == 0:
        return "none passed"
    text = number(value and value * CAPTIONS[name].scale)
    return f">= {text}" if series.at_least else text
