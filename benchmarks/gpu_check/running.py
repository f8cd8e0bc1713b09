"""Runs each part in a process of its own: after a CUDA error, no later call in a process works."""

import faulthandler
import gc
import importlib
import logging
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from benchmarks.gpu_check.parts import Part
from harness.gpu.forks import forks

if TYPE_CHECKING:
    from harness.gpu.rig import Rig

Verdict = Literal["ok", "FAILED", "skipped"]
OUT_OF_TIME = "the time was up: raise --minutes, or pick parts with --only"
_STARTING = "starting"
_STACKS_S = 5
_OWN_PACKAGES = ("kvrelay", "harness", "benchmarks")
_SERVICES = "kvrelay.bench"
"""What a checkout that was never built lacks, of that which the parts import."""


@dataclass(frozen=True)
class Outcome:
    label: str
    verdict: Verdict
    detail: str = ""
    figures: dict[str, float] = field(default_factory=dict)


def run_part(part: Part, rig: dict[str, Any], log: Path, left_s: float) -> Iterator[Outcome]:
    """`rig` has a `Rig`'s fields. All that the part started has ended when this has."""
    if left_s <= 0:
        yield Outcome("every check", "skipped", OUT_OF_TIME)
        return
    ours, theirs = forks().Pipe(duplex=False)
    process = forks().Process(target=_main, args=(part, rig, log, theirs))
    now_s, label = time.monotonic(), _STARTING
    stuck_s, late_s = now_s + part.limit_s, now_s + left_s
    process.start()
    theirs.close()
    try:
        while ours.poll(max(0, min(stuck_s, late_s) - time.monotonic())):
            if (message := ours.recv()) is None:
                return
            if isinstance(message, Outcome):
                yield message
            else:
                label, stuck_s = message, time.monotonic() + part.limit_s
        if late_s < stuck_s:
            yield Outcome(f"{label}, and the rest", "skipped", OUT_OF_TIME)
        else:
            _log_stacks(process)
            yield Outcome(label, "FAILED", f"it had not ended after {part.limit_s:g} s")
    except EOFError:
        process.join()
        code = process.exitcode
        how = signal.strsignal(-code) if code < 0 else f"status {code}"
        yield Outcome(label, "FAILED", f"the part's process died: {how}")
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()


def _log_stacks(process: BaseProcess) -> None:
    """Its fault handler writes down every thread's, even of one that waits inside CUDA."""
    with suppress(ProcessLookupError):
        os.kill(process.pid, signal.SIGUSR1)
    process.join(_STACKS_S)


def run_checks(part: Part, rig: "Rig") -> Iterator[str | Outcome]:
    """In this process. Each check's label comes before it runs, and its outcome afterwards."""
    import torch

    try:
        for label, check in getattr(importlib.import_module(part.module), part.function)(rig):
            yield label
            rig.figures.clear()
            try:
                outcome = Outcome(label, "ok", check() or "", dict(rig.figures))
            except Exception as error:
                outcome = Outcome(label, *_judge(error), dict(rig.figures))
            yield outcome
            gc.collect()
            torch.cuda.empty_cache()
    except Exception as error:
        yield Outcome("the rest of the part", *_judge(error))


def _judge(error: Exception) -> tuple[Verdict, str]:
    from harness.gpu.rig import Skipped

    if isinstance(error, Skipped):
        return "skipped", str(error)
    missing = isinstance(error, ModuleNotFoundError) and error.name
    if missing and (missing == _SERVICES or not missing.startswith(_OWN_PACKAGES)):
        return "skipped", f"{missing} is not installed"
    traceback.print_exception(error)
    return "FAILED", f"{type(error).__name__}: {error}".partition("\n")[0]


def _main(part: Part, rig: dict[str, Any], log: Path, pipe: Connection) -> None:
    os.setpgid(0, 0)
    with log.open("a") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
            stream.reconfigure(line_buffering=True)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, chain=True)  # The signal then ends the process.
    logging.basicConfig(format="%(levelname)s %(name)s: %(message)s")
    logging.getLogger("kvrelay").setLevel(logging.INFO)
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton.runtime.interpreter")
    from harness.gpu.rig import Rig

    for message in run_checks(part, Rig(**rig)):
        pipe.send(message)
    pipe.send(None)
