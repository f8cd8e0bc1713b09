"""Replay a Mooncake-format trace on simulated prefill workers, and count the cached tokens.

    python -m benchmarks.routing conversation_trace.jsonl

The routing, the frontends' maps of the caches, and the workers' schedulers, pools and heartbeats
are the real ones. Only a step's time is made up: it is in proportion to its tokens. There is no
randomness and no clock, so every run prints the same figures.
"""

import argparse
import heapq
import itertools
import json
import logging
import statistics
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvrelay.frontend.dispatch.roster import Roster, Worker
from kvrelay.frontend.dispatch.routing import Need, assign, choose
from kvrelay.kv.prefix import Prefix
from kvrelay.prefill.role import PrefillRole
from kvrelay.protocol.actions import Send
from kvrelay.protocol.messages import Opening, Output, Peer, Ping, Status, Submit, WorkerInfo
from kvrelay.protocol.sampling import Sampling
from kvrelay.runtime.clock import HEARTBEAT_S
from kvrelay.scheduling.scheduler import Limits
from kvrelay.scheduling.step import ChunkResult, Step
from kvrelay.worker.core import Policy, WorkerCore

TRACE_BLOCK = 512
"""The trace has one id for this many tokens and shows no finer sharing, so it is our block too."""
SCALE = 16
"""One simulated token stands for this many, which makes a run that much quicker."""
BLOCK_SIZE = TRACE_BLOCK // SCALE
STEP_TOKENS = 8192 // SCALE
_NEVER = 10**9


@dataclass(frozen=True)
class Request:
    at_s: float
    length: int
    ids: tuple[int, ...]

    def tokens(self) -> tuple[int, ...]:
        whole = itertools.chain.from_iterable((each,) * BLOCK_SIZE for each in self.ids)
        return tuple(whole)[: -(-self.length // SCALE)]


@dataclass(frozen=True)
class Setup:
    workers: int
    kv_tokens: int
    """Of each worker."""
    tokens_per_s: float
    frontends: int = 1
    cache_aware: bool = True


@dataclass(frozen=True)
class Result:
    cached_tokens: int
    skew: float
    """The busiest worker's computed tokens over the mean."""
    waits_s: list[float]
    """From each request's arrival to the end of its prompt."""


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


class Replay:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        policy = Policy(Limits(512, STEP_TOKENS, STEP_TOKENS), _NEVER, _NEVER, _NEVER)
        self._cores: dict[str, WorkerCore] = {}
        for number in range(setup.workers):
            peer, blocks = Peer(f"prefill-{number}"), setup.kv_tokens // TRACE_BLOCK
            info = WorkerInfo(peer, "prefill", 0, "", "", _NEVER, _NEVER, BLOCK_SIZE, 1, blocks)
            self._cores[peer.id] = WorkerCore(info, b"", policy, PrefillRole)
        self._steps: dict[str, deque[Step]] = {name: deque() for name in self._cores}
        self._rosters = {Peer(str(k)): Roster("", _NEVER) for k in range(setup.frontends)}
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = itertools.count()
        self._now_s = 0.0
        self._open: dict[int, tuple[Worker, float]] = {}
        self._waits_s: list[float] = []

    def run(self, requests: list[Request]) -> Result:
        self._now_s = requests[0].at_s
        self._heartbeat()
        frontends = itertools.cycle(self._rosters)
        for room, request in enumerate(requests):
            self._at(request.at_s, self._arrive, next(frontends), room, request)
        while len(self._waits_s) < len(requests):
            self._now_s, _, call, arguments = heapq.heappop(self._events)
            call(*arguments)
        work = [core.scheduler.work for core in self._cores.values()]
        computed = [each.computed_tokens for each in work]
        skew = max(computed) / statistics.fmean(computed)
        return Result(SCALE * sum(each.cached_tokens for each in work), skew, self._waits_s)

    def _at(self, at_s: float, call: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._events, (at_s, next(self._order), call, arguments))

    def _heartbeat(self) -> None:
        for frontend, core in itertools.product(self._rosters, self._cores.values()):
            core.on_message(frontend, Ping(self._now_s, routes=True), self._now_s)
            self._deliver(core)
        # A lone frontend learns nothing from later ones.
        if len(self._rosters) > 1:
            self._at(self._now_s + HEARTBEAT_S, self._heartbeat)

    def _arrive(self, frontend: Peer, room: int, request: Request) -> None:
        roster, tokens = self._rosters[frontend], request.tokens()
        need = Need(
            len(tokens), 0, 1, prefix=Prefix(tokens, "") if self._setup.cache_aware else None
        )
        route = choose(roster, need)
        if route is None or route.prefill is None:
            raise SystemExit(f"a prompt of {request.length:,} tokens does not fit a worker's cache")
        assign(roster, route, need, room, self._now_s)
        self._open[room] = route.prefill, self._now_s
        core = self._cores[route.prefill.id]
        order = Submit(room, tokens, (), (0,), Sampling(0), core.info.peer, None)
        core.on_message(frontend, order, self._now_s)
        self._flush(core)

    def _flush(self, core: WorkerCore) -> None:
        steps = self._steps[core.info.peer.id]
        while step := core.next_step(self._now_s):
            steps.append(step)
            if len(steps) == 1:
                self._start(core, step)
        self._deliver(core)

    def _start(self, core: WorkerCore, step: Step) -> None:
        tokens = SCALE * sum(len(chunk.tokens) for chunk in step.chunks)
        self._at(self._now_s + tokens / self._setup.tokens_per_s, self._finish, core)

    def _finish(self, core: WorkerCore) -> None:
        steps = self._steps[core.info.peer.id]
        core.finish_step([ChunkResult()] * len(steps.popleft().chunks), self._now_s)
        if steps:
            self._start(core, steps[0])
        self._flush(core)

    def _deliver(self, core: WorkerCore) -> None:
        for action in core.take_actions():
            match action:
                case Send(to, Status() as status):
                    self._rosters[to].update(status, self._now_s)
                case Send(_, Output(reports)):
                    for room in (each.room for each in reports if isinstance(each, Opening)):
                        worker, since_s = self._open.pop(room)
                        worker.prompt_tokens.charge(room, 0)
                        self._waits_s.append(self._now_s - since_s)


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
