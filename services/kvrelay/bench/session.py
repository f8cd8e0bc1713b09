"""Takes servers through their measurements, and reports whatever was measured."""

import asyncio
import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from functools import partial

from kvrelay.bench.client import Client, connect
from kvrelay.bench.interrupts import Interrupts
from kvrelay.bench.outputs import Outputs
from kvrelay.bench.progress import Bar
from kvrelay.bench.prompts import ChatRequest, Prompts
from kvrelay.bench.results import Results, Run
from kvrelay.bench.settings import MeasureSettings
from kvrelay.bench.summary import chunkless_share, drafted_share
from kvrelay.bench.table import print_tables
from kvrelay.bench.workload import Context
from kvrelay.bench.workloads import chosen_workloads
from kvrelay.runtime.errors import StartupError

_WARM_UP_LENGTHS = (64, 16)
_WARM_UP_CHAT = ChatRequest((("user", "Hello!"),), 4)
_WARM_UP_S = 60
"""For a server that has answered before. One that hangs must not cost --timeout-s each time."""
_MOST_FAILURES = 2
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
        self.failures = 0
        """How many measurements in a row ended before the workload did."""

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
    targets: Sequence[Target],
    results: Results,
    outputs: Outputs,
    interrupts: Interrupts,
    *,
    as_json: bool = False,
    leave_out: bool = False,
) -> int:
    """Adds to `results`. Returns the exit status: 1 if anything failed, and 130 after Ctrl-C.

    A server that fails its first request ends the session, or with `leave_out` only its own part.
    """
    try:
        usable = [target for target in targets if _is_usable(target, interrupts, leave_out)]
        runs = _measure_all(usable, results, outputs, interrupts)
        status = int(len(usable) < len(targets) or any(run.errors for run in runs))
    except KeyboardInterrupt:
        print("kvrelay: interrupted; keeping what was measured", file=sys.stderr)
        status = _INTERRUPTED
    if any(server.runs for server in results.servers):
        with interrupts.deferred():
            outputs.save(results)
        if as_json:
            print(results.to_json(), end="")
        else:
            print_tables(results)
        outputs.plot(results)
    return status


def _is_usable(target: Target, interrupts: Interrupts, leave_out: bool) -> bool:
    try:
        with target.awake():
            interrupts.run(partial(_check, target))
    except StartupError as error:
        if not leave_out:
            raise
        print(f"leaving out {target.label}: {error}", file=sys.stderr)
        return False
    return True


def _measure_all(
    targets: Sequence[Target], results: Results, outputs: Outputs, interrupts: Interrupts
) -> list[Run]:
    steps, runs = schedule(targets), []
    for target in targets:
        results.server(target.label, target.url, target.model)
    with Bar(len(steps)) as bar:
        for repeat, name, target in steps:
            started = datetime.now(UTC).isoformat(timespec="milliseconds")
            run = Run(name, target.workloads[name].shape, started, interrupted=True)
            try:
                _attempt(target, repeat, run, bar, interrupts)
            finally:
                if run.requests or run.trials:
                    results.server(target.label, target.url, target.model).runs.append(run)
            runs.append(run)
            with interrupts.deferred():
                outputs.save(results)
            bar.end_measurement()
    return runs


def _attempt(target: Target, repeat: int, run: Run, bar: Bar, interrupts: Interrupts) -> None:
    """Whatever goes wrong becomes an error of this run, so that the other servers go on."""
    try:
        if target.failures >= _MOST_FAILURES:
            raise StartupError(f"skipped after {_MOST_FAILURES} failed measurements in a row")
        with target.awake():
            interrupts.run(partial(_measure, target, repeat, run, bar))
    except Exception as error:
        target.failures += 1
        run.requests += 1
        run.errors[str(error) if isinstance(error, StartupError) else repr(error)] = 1
    else:
        target.failures, run.interrupted = 0, False


async def _check(target: Target) -> None:
    """A server that cannot be measured says so before any time is spent."""
    async with connect(target.url, target.settings) as client:
        try:
            target.model = await client.find_model()
        except StartupError as error:
            raise StartupError(f"{target.url}: {error}") from None
        real_text = all(workload.real_text for workload in target.workloads.values())
        if cause := await _warm_up(client, target.settings, real_text):
            hint = ""
            if "vocab" in cause.lower():
                hint = "; prompts use ids below --vocab-size"
            elif target.settings.model and "model" in cause.lower():
                hint = f"; --model or KVRELAY_MODEL asks for {target.model!r}"
            raise StartupError(f"{target.url}: {cause}{hint}")


async def _warm_up(client: Client, settings: MeasureSettings, real_text: bool) -> str | None:
    """Returns why it failed, if it did."""
    ids = Prompts(settings.vocab_size).request(*_WARM_UP_LENGTHS)
    stream = await client.aside().send(_WARM_UP_CHAT if real_text else ids)
    return stream.error and f"the warm-up request failed: {stream.error}"


async def _measure(target: Target, repeat: int, run: Run, bar: Bar) -> None:
    settings, workload = target.settings, target.workloads[run.workload]
    seed = None if settings.seed is None else f"{settings.seed}/{run.workload}/{repeat}"

    def announce(detail: str = "") -> None:
        bar.begin(f"{target.label}: {run.workload} {detail}", workload.requests)

    async with connect(target.url, settings) as client:
        client.model, client.on_end = target.model, bar.end_request
        announce()
        try:
            async with asyncio.timeout(_WARM_UP_S):
                cause = await _warm_up(client, settings, workload.real_text)
        except TimeoutError:
            cause = f"the warm-up request had no answer within {_WARM_UP_S} s"
        if cause:
            raise StartupError(cause)
        try:
            await workload.measure(
                Context(client, Prompts(settings.vocab_size, seed), run, announce, repeat)
            )
        finally:
            run.requests = sum(stream.ended_s is not None for stream in client.streams)
            run.errors = dict(Counter(stream.error for stream in client.streams if stream.error))
            if not workload.real_text and (share := drafted_share(client.streams)):
                run.notes.append(
                    f"{share:.0%} of the tokens were drafts, which answers to random ids flatter: "
                    "compare servers with drafting off"
                )
            if share := chunkless_share(client.streams):
                run.notes.append(
                    f"{share:.2%} of the tokens had no chunk of their own, so some gaps and pauses "
                    "span several tokens"
                )
