"""A simulation: replay a request trace through the real planner, on simulated workers.

python -m benchmarks.autoscaling conversation_trace.jsonl [--plot autoscaling.png]

The trace is in the format of Mooncake's FAST'25 release (github.com/kvcache-ai/Mooncake,
Apache-2.0): a JSON object per line, with `timestamp` in ms, `input_length` and `output_length`.
"""

import argparse
import functools
import itertools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from harness.fixed_splits import HOUR_S, MAX_POOL_SIZE, Score, cheapest_split, score
from harness.simulated_pools import Costs, Request, simulate
from kvrelay.operator.policy import Bounds, ScalingPolicy

CONTEXT = 131072
COSTS = Costs()


@dataclass(frozen=True)
class Variation:
    """Both functions take the share of the run that has passed."""

    rate: Callable[[float], float]
    """How many times faster than recorded the trace is played."""
    mix: Callable[[float], float]
    """Prompts are this many times as long, and answers this many times shorter."""


def _steps(*levels: float) -> Callable[[float], float]:
    return lambda share: levels[int(share * len(levels))]


LOADS = {
    "recorded": None,
    "waves": Variation(
        rate=lambda share: 1.75 - 1.25 * math.cos(2 * math.pi * share),
        mix=lambda share: 0.7 * 1.6 ** math.sin(4 * math.pi * share),
    ),
    "steps": Variation(rate=_steps(1, 2, 3, 1.5, 0.5, 1), mix=_steps(1, 0.5, 0.8, 0.4)),
}


class _Line(msgspec.Struct):
    timestamp: float
    input_length: Annotated[int, msgspec.Meta(ge=1, le=CONTEXT)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=CONTEXT)]


def read_trace(path: Path) -> list[Request]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        lines = msgspec.json.Decoder(_Line).decode_lines(text)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read the trace {path}: {error}")
    lines.sort(key=lambda line: line.timestamp)
    if not lines or lines[0].timestamp == lines[-1].timestamp:
        sys.exit(f"the trace {path} needs requests at two or more times")
    start = lines[0].timestamp
    return [
        Request((line.timestamp - start) / 1000, line.input_length, max(1, line.output_length))
        for line in lines
    ]


def vary(trace: list[Request], variation: Variation, span_s: float) -> list[Request]:
    """Play the trace in a loop, at a changing speed and with changing lengths."""
    gaps_s = [after.arrival_s - before.arrival_s for before, after in itertools.pairwise(trace)]
    looped = itertools.cycle(zip(trace, [*gaps_s, max(gaps_s)], strict=True))
    requests, now_s = [], 0.0
    while now_s < span_s:
        request, gap_s = next(looped)
        mix = variation.mix(now_s / span_s)
        prompt = min(CONTEXT, math.ceil(request.prompt * mix))
        requests.append(Request(now_s, prompt, min(CONTEXT, math.ceil(request.answer / mix))))
        now_s += gap_s / variation.rate(now_s / span_s)
    return requests


@dataclass(frozen=True)
class Comparison:
    name: str
    requests: list[Request]
    planned: Score
    fixed: Score
    """The cheapest split that does as well."""
    passable: Score
    """The cheapest split that reaches 95%."""


def compare(name: str, requests: list[Request], policy: ScalingPolicy) -> Comparison:
    """The planner starts from the split that the first ten minutes would have needed."""

    def fixed_on(part: list[Request]) -> Callable[[int, int], Score]:
        return functools.cache(
            lambda p, d: score(simulate(part, COSTS, {"prefill": p, "decode": d}), policy)
        )

    opening = [request for request in requests if request.arrival_s < 600]
    _, prefill, decode = cheapest_split(fixed_on(opening), 0.95, (1, 1)).sizes[0]
    planned = score(
        simulate(requests, COSTS, {"prefill": prefill, "decode": decode}, policy), policy
    )
    _, prefills, decodes = zip(*planned.sizes, strict=True)
    fixed = fixed_on(requests)
    equal = cheapest_split(fixed, planned.share, (max(prefills), max(decodes)))
    return Comparison(
        name, requests, planned, equal, cheapest_split(fixed, 0.95, equal.sizes[0][1:])
    )


def report(each: Comparison) -> str:
    planned = each.planned
    lines = [
        f"{each.name}: {len(each.requests):,} requests",
        f"  planner: {planned.share:.1%} within both targets "
        f"(TTFT {np.mean(planned.ttft_met):.1%}, gap {np.mean(planned.gap_met):.1%}), "
        f"{planned.worker_hours:.1f} worker-hours, {len(planned.sizes) - 1} resizes",
    ]
    for label, fixed in (("that does as well", each.fixed), ("that reaches 95%", each.passable)):
        _, prefill, decode = fixed.sizes[0]
        lines.append(
            f"  cheapest fixed split {label}: {prefill}+{decode}, {fixed.share:.1%}, "
            f"{fixed.worker_hours:.1f} worker-hours; "
            f"the planner uses {planned.worker_hours / fixed.worker_hours - 1:+.1%}"
        )
    return "\n".join(lines)


def plot(comparisons: list[Comparison], policy: ScalingPolicy, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((4.6 * len(comparisons) + 0.4, 7), layout="constrained")
    figure.suptitle(
        f"Simulation, not a measurement: targets of {policy.ttft_target_s:g} s to the first token "
        f"and {1000 * policy.token_gap_target_s:g} ms a token"
    )
    grid = figure.subplots(3, len(comparisons), sharex="col", sharey="row", squeeze=False)
    for (load, size, met), each in zip(grid.T, comparisons, strict=True):
        arrival_s, prompts, answers = np.array(each.requests).T
        end_h = arrival_s[-1] / HOUR_S
        edges = np.linspace(0, end_h, max(2, round(end_h * 12) + 1))
        total = functools.partial(_totals, arrival_s / HOUR_S, edges)
        bin_s = edges[1] * HOUR_S
        load.set_title(each.name)
        load.stairs(total(prompts) / bin_s, edges, baseline=None, label="prompts")
        load.stairs(total(answers) / bin_s, edges, baseline=None, label="answers")
        load.set_yscale("log")
        times_s, *pools = zip(*each.planned.sizes, strict=True)
        hours = [*(time_s / HOUR_S for time_s in times_s), end_h]
        for index, role in enumerate(("prefill", "decode")):
            color = f"C{index}"
            size.stairs(pools[index], hours, baseline=None, color=color, label=role)
            size.axhline(each.fixed.sizes[0][1 + index], color=color, ls=":", label=f"fixed {role}")
        for label, result, style in (("planner", each.planned, "-"), ("fixed", each.fixed, ":")):
            share = total(result.ttft_met & result.gap_met) / np.maximum(1, total(None))
            met.stairs(100 * share, edges, baseline=None, color="black", ls=style, label=label)
        met.set_xlabel("hours")
    labels = ("tokens/s", "workers", "% within both targets")
    for axes, label in zip(grid[:, 0], labels, strict=True):
        axes.set_ylabel(label)
        axes.legend(fontsize="small", loc="best" if axes is grid[1, 0] else "center right")
    grid[1, 0].set_ylim(bottom=0)
    grid[1, 0].yaxis.get_major_locator().set_params(integer=True)
    figure.savefig(path, dpi=90)


def _totals(times: np.ndarray, edges: np.ndarray, values: np.ndarray | None) -> np.ndarray:
    return np.histogram(times, edges, weights=None if values is None else values.astype(float))[0]


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("must be above 0")
    return float(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("trace", type=Path)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--hours", type=_positive, default=6, help="of each varied load")
    parser.add_argument("--ttft-target-s", type=_positive, default=10)
    parser.add_argument("--token-gap-target-s", type=_positive, default=0.025)
    parser.add_argument("--startup-s", type=_positive, default=120)
    parser.add_argument("--plot", type=Path, help="where to save a picture")
    options = parser.parse_args()
    policy = ScalingPolicy(
        ttft_target_s=options.ttft_target_s,
        token_gap_target_s=options.token_gap_target_s,
        bounds={"prefill": Bounds(1, MAX_POOL_SIZE, 4), "decode": Bounds(1, MAX_POOL_SIZE, 4)},
        gpu_budget=None,
        startup_s=options.startup_s,
        interval_s=10,
    )
    trace, comparisons = read_trace(options.trace), []
    print("A simulation: the planner is real, and the workers are not.")
    for name in options.loads:
        variation = LOADS[name]
        requests = vary(trace, variation, options.hours * HOUR_S) if variation else trace
        comparisons.append(compare(name, requests, policy))
        print(report(comparisons[-1]), flush=True)
    if options.plot:
        plot(comparisons, policy, options.plot)


if __name__ == "__main__":
    main()
