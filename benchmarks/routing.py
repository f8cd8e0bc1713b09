"""Replay a Mooncake-format trace on simulated prefill workers, and count the cached tokens.

    python -m benchmarks.routing conversation_trace.jsonl

The routing, schedulers and caches are the real ones. Only a step's time is made up, in proportion
to its tokens, so every run prints the same figures.
"""

import argparse
import itertools
import json
import logging
import statistics
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from harness.simulated_routing import Replay, Request, Setup


def read_trace(path: Path) -> list[Request]:
    lines = path.read_text(encoding="utf-8-sig").splitlines()
    rows = [json.loads(line) for line in lines if line.strip()]
    requests = [
        Request(row["timestamp"] / 1000, row["input_length"], tuple(row["hash_ids"]))
        for row in rows
    ]
    if len({request.at_s for request in requests}) < 2:
        raise ValueError("it needs requests at two times or more")
    return sorted(requests, key=lambda request: request.at_s)


def compare(requests: list[Request], setup: Setup, load: float) -> str:
    """A table's row. One shared cache is one worker with the memory and the speed of them all."""
    total = sum(request.length for request in requests)
    offered_per_s = total / (requests[-1].at_s - requests[0].at_s)
    setup = replace(setup, tokens_per_s=offered_per_s / load / setup.workers)
    shared = Setup(1, setup.workers * setup.kv_tokens, setup.workers * setup.tokens_per_s)
    best = Replay(shared).run(requests).cached_tokens
    cells = [f"{setup.kv_tokens:,}", f"{load:g}", str(setup.frontends), f"{best / total:.1%}"]
    for cache_aware in (True, False):
        result = Replay(replace(setup, cache_aware=cache_aware)).run(requests)
        cells += [
            f"{result.cached_tokens / best:.1%}" if best else "-",
            f"{result.skew:.2f}",
            f"{statistics.fmean(result.waits_s):.2f} s",
        ]
    return f"| {' | '.join(cells)} |"


def table(requests: list[Request], options: argparse.Namespace) -> Iterator[str]:
    yield (
        "| KV tokens a worker | Load | Frontends | Shared cache's hits | Cache-aware: of those "
        "| Busiest | Mean TTFT | Least loaded: of those | Busiest | Mean TTFT |"
    )
    yield "|---" * 10 + "|"
    cases = itertools.product(options.kv_tokens, options.load, options.frontends)
    for kv_tokens, load, frontends in cases:
        yield compare(requests, Setup(options.workers, kv_tokens, 0.0, frontends), load)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.routing",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("trace", type=Path)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--frontends", type=int, nargs="+", default=[1])
    parser.add_argument(
        "--kv-tokens", type=int, nargs="+", default=[450_000, 2_000_000], help="of each worker"
    )
    parser.add_argument(
        "--load",
        type=float,
        nargs="+",
        default=[0.3, 0.9],
        help="the share of the time that workers would be busy with no cache",
    )
    options = parser.parse_args()
    if min(options.workers, *options.frontends, *options.kv_tokens, *options.load) <= 0:
        parser.error("every number must be above 0")
    logging.disable(logging.INFO)
    try:
        requests = read_trace(options.trace)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{options.trace} is not a Mooncake-format trace: {error!r}")
    for line in table(requests, options):
        print(line, flush=True)


if __name__ == "__main__":
    main()
