"""The figures that parts record by name, and the two tables that are made of them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

DEFAULT, SAME_BITS, FP8 = "default", "same bits", "FP8"
"""The modes in which the 8B shape is timed. A figure of one is named (mode, what)."""
PREFILL_ATTENTION, LONE_ATTENTION = "prefill attention", "decode attention, one stream"
PREFILL_STEP, DECODE_STEP, LONE_STEP = "prefill step", "decode step", "decode step, one stream"
HOST, CLIENTS = "the host's time", "clients"
OVER_PEER, FREED = "over the peer", "freed"
_MOST_COST = 0.05

Figures = Mapping[str, float]


def named(mode: str, what: str) -> str:
    return f"{mode}: {what}"


@dataclass(frozen=True)
class _Target:
    label: str
    figure: str
    goal: float
    form: str
    at_most: bool = False


_PERCENT, _MS, _RATE = "{:.0%}", "{:.2f} ms", "{:,.0f} tokens/s"
_TARGETS = (
    _Target(
        "Prefill attention, of the matrix peak", named(DEFAULT, PREFILL_ATTENTION), 0.6, _PERCENT
    ),
    _Target(
        "Decode attention for one stream of 8,000 tokens, of bandwidth",
        named(DEFAULT, LONE_ATTENTION),
        0.8,
        _PERCENT,
    ),
    _Target("A decode step of 256 streams", named(DEFAULT, DECODE_STEP), 10.5, _MS, at_most=True),
    _Target("The host's time for that step", named(DEFAULT, HOST), 1, _MS, at_most=True),
    _Target("256 clients, bf16, the same bits", named(SAME_BITS, CLIENTS), 16_000, _RATE),
    _Target("The same over HTTP, against the peer", OVER_PEER, 1.1, "{:.2f}x"),
    _Target("256 clients, FP8 weights and KV, the same bits", named(FP8, CLIENTS), 24_000, _RATE),
    _Target("A killed prefill's memory is free", named("prefill", FREED), 2, "{:.2f} s", True),
    _Target("A killed decode's memory is free", named("decode", FREED), 2, "{:.2f} s", True),
)
_COSTS = {
    CLIENTS: ("256 clients", _RATE),
    DECODE_STEP: ("A decode step of 256 streams", _MS),
    LONE_STEP: ("A decode step of one stream of 8,000 tokens", _MS),
    PREFILL_STEP: ("A prefill step of two long prompts", _RATE),
}


def target_rows(figures: Figures) -> Iterator[tuple[str, ...]]:
    yield "Figure", "Measured", "Target on an H100", "Met"
    for target in _TARGETS:
        goal, value = target.form.format(target.goal), figures.get(target.figure)
        if value is None:
            yield target.label, "not measured", goal, ""
        else:
            met = value <= target.goal if target.at_most else value >= target.goal
            shown = "never" if value == float("inf") else target.form.format(value)
            yield target.label, shown, goal, "yes" if met else "no"


def cost_rows(figures: Figures) -> Iterator[tuple[str, ...]]:
    """The cost is the extra time that the same work takes."""
    yield "Figure", "Default", "`--deterministic`", "Cost", f"Under {_MOST_COST:.0%}"
    for what, (label, form) in _COSTS.items():
        default, same = (figures.get(named(mode, what)) for mode in (DEFAULT, SAME_BITS))
        if default and same:
            cost = (default / same if form == _RATE else same / default) - 1
            cheap = "yes" if cost < _MOST_COST else "no"
            yield label, form.format(default), form.format(same), f"{cost:+.1%}", cheap
        else:
            yield label, "not measured", "", "", ""
