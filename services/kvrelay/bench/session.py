"""Takes servers through their measurements, and reports whatever was measured."""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import UTC, datetime

import uvloop

from kvrelay.bench.client import Client, connect
from kvrelay.bench.outputs import Outputs
from kvrelay.bench.progress import Bar
from kvrelay.bench.prompts import Prompts
from kvrelay.bench.results import Results, Run
from kvrelay.bench.settings import MeasureSettings
from kvrelay.bench.table import print_tables
from kvrelay.bench.workloads import Context, chosen_workloads
from kvrelay.runtime.errors import StartupError

_WARM_UP_LENGTHS = (64, 16)
_INTERRUPTED = 130


class Target:
    """A server to measure. `awake` is entered around everything that is sent to it."""

    def __init__(
        self,
        label: str,
        url: str,
        settings: MeasureSettings,
        awake: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        self.label, self.url, self.settings, self.awake = label, url, settings, awake
        self.workloads = chosen_workloads(settings)
        self.model = ""

    def repeats(self, workload: str) -> int:
        if workload not in self.workloads:
            return 0
        fewer = self.settings.goodput_repeats if workload == "goodput" else None
        return min(fewer or self.settings.repeats, self.settings.repeats)


def schedule(targets: Sequence[Target]) -> list[tuple[int, str, Target]]:
    """A machine's speed drifts, so the servers take each workload one right after another."""
    workloads = dict.fromkeys(name for target in targets for name in target.workloads)
    return [
        (repeat, workload, target)
        for repeat in range(max((target.settings.repeats for target in targets), default=0))
        for workload in workloads
        for target in targets
        if repeat < target.repeats(workload)
    ]


def run_session(
    targets: Sequence[Target], results: Results, outputs: Outputs, *, as_json: bool = False
) -> int:
    """Adds to `results`. Returns the exit status: 1 if a request failed, and 130 after Ctrl-C."""
    try:
        runs = _measure_all(targets, results, outputs)
        status = int(any(run.errors for run in runs))
    except KeyboardInterrupt:
        print("kvrelay: interrupted; keeping what was measured", file=sys.stderr)
        status = _INTERRUPTED
    if any(server.runs for server in results.servers):
        outputs.save(results)
        if as_json:
            print(results.to_json(), end="")
        else:
            print_tables(results)
        outputs.plot(results)
    return status


def _measure_all(targets: Sequence[Target], results: Results, outputs: Outputs) -> list[Run]:
    steps, runs = schedule(targets), []
    with Bar(len(steps)) as bar:
        for target in targets:
            with target.awake():
                uvloop.run(_check(target))
            results.server(target.label, target.url, target.model)
        for repeat, name, target in steps:
            started = datetime.now(UTC).isoformat(timespec="milliseconds")
            run = Run(name, target.workloads[name].shape, started, interrupted=True)
            try:
                with target.awake():
                    uvloop.run(_measure(target, repeat, run, bar))
                run.interrupted = False
            finally:
                if run.requests or run.trials:
                    results.server(target.label, target.url, target.model).runs.append(run)
            runs.append(run)
            outputs.save(results)
            bar.end_measurement()
    return runs


async def _check(target: Target) -> None:
    """A server that cannot be measured says so before any time is spent."""
    async with connect(target.url, target.settings) as client:
        try:
            target.model = await client.find_model()
        except StartupError as error:
            raise StartupError(f"{target.url}: {error}") from None
        if cause := await _warm_up(client, target.settings):
            hint = "; prompts use ids below --vocab-size" if "vocab" in cause.lower() else ""
            raise StartupError(f"{target.url}: {cause}{hint}")


async def _warm_up(client: Client, settings: MeasureSettings) -> str | None:
    """Returns why it failed, if it did."""
    stream = await client.aside().send(Prompts(settings.vocab_size).request(*_WARM_UP_LENGTHS))
    return stream.error and f"the warm-up request failed: {stream.error}"


async def _measure(target: Target, repeat: int, run: Run, bar: Bar) -> None:
    settings, workload = target.settings, target.workloads[run.workload]
    seed = None if settings.seed is None else f"{settings.seed}/{run.workload}/{repeat}"

    def announce(detail: str = "") -> None:
        bar.begin(f"{target.label}: {run.workload} {detail}", workload.requests)

    async with connect(target.url, settings) as client:
        client.model, client.on_end = target.model, bar.end_request
        announce()
        if cause := await _warm_up(client, settings):
            run.requests, run.errors = 1, {cause: 1}
            return
        try:
            await workload.measure(
                Context(client, Prompts(settings.vocab_size, seed), run, announce)
            )
        finally:
            run.requests = sum(stream.ended_s is not None for stream in client.streams)
            run.errors = dict(Counter(stream.error for stream in client.streams if stream.error))
