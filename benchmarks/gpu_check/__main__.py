"""Check the GPU path, time it beside the GPU's measured limits, and write a report.

It needs no network and no model, and its servers listen only on loopback.
"""

import argparse
import math
import os
import shlex
import shutil
import signal
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from benchmarks.gpu_check.parts import MACHINE, PARTS
from benchmarks.gpu_check.redaction import Redactor
from benchmarks.gpu_check.report import PartReport, Report, describe
from benchmarks.gpu_check.running import run_part

PEERS = {
    "vllm": "vllm serve {model} --load-format dummy --host 127.0.0.1 --port {port}",
}
"""Each in its default mode."""
_REHEARSAL_PATIENCE = 10
"""The interpreter is this much slower to count as stuck."""
_INTERRUPTED = 130


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run, in this order")
    add(
        "--rehearse",
        action="store_true",
        help="run tiny shapes on the CPU, under Triton's interpreter: the figures mean nothing",
    )
    add(
        "--peer",
        default="",
        help=f"a server to run beside ours: {' or '.join(PEERS)}, or a command that serves random "
        "weights for the folder {model} on 127.0.0.1:{port}",
    )
    add("--minutes", type=float, default=math.inf, help="leave out what has not run by then")
    add("--report", type=Path, default=Path("gpu-check.md"), help="(default: %(default)s)")
    arguments = parser.parse_args()
    if not arguments.minutes > 0:
        parser.error("--minutes must be a number above 0")
    arguments.peer = PEERS.get(arguments.peer, arguments.peer)
    if problem := arguments.peer and _problem_with_peer(arguments.peer):
        parser.error(f"--peer {problem}")
    if arguments.report.is_dir() or not os.access(arguments.report.parent, os.W_OK):
        parser.error(f"--report {arguments.report} cannot be written")
    return arguments


def _problem_with_peer(command: str) -> str | None:
    if "{model}" not in command or "{port}" not in command:
        return f"must be {' or '.join(PEERS)}, or a command with {{model}} and {{port}} in it"
    try:
        program = shlex.split(command)[0]
    except ValueError as error:
        return f"is not a command: {error}"
    return None if shutil.which(program) else f"needs {program}, which is not on PATH"


def prepare_environment(rehearsal: bool) -> None:
    """The user's own settings must not shape a check, or join its servers to a real cluster."""
    for name in [name for name in os.environ if name.startswith(("KVRELAY_", "OTEL_"))]:
        del os.environ[name]
    os.environ |= {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": "1" if rehearsal else "0"}
    os.environ["PYTHONFAULTHANDLER"] = "1"  # A server that crashes in native code says where.


def run(arguments: argparse.Namespace, report: Report, folder: Path) -> int:
    rig = {"rehearsal": arguments.rehearse, "folder": folder, "peer": arguments.peer}
    deadline_s = time.monotonic() + 60 * arguments.minutes
    patience = _REHEARSAL_PATIENCE if arguments.rehearse else 1
    parts = {"machine": MACHINE} | {name: PARTS[name] for name in arguments.only}
    for name, part in parts.items():
        found = report.parts[name] = PartReport(folder / f"{name}.log")
        started_s, part = time.monotonic(), replace(part, limit_s=patience * part.limit_s)
        with closing(run_part(part, rig, found.log, deadline_s - started_s)) as outcomes:
            for outcome in outcomes:
                if name == "machine" and outcome.verdict != "ok":
                    print(f"{report.excerpt(name)}\n{outcome.detail}".strip(), file=sys.stderr)
                    return 2
                found.outcomes.append(outcome)
                found.took_s = time.monotonic() - started_s
                print(describe(name, outcome), flush=True)
                report.write()
    print(f"\n{report.summary()}\nThe report, with each part's log, is in {arguments.report}")
    return 1 if report.counts["FAILED"] else 0


def main() -> int:
    arguments = parse()
    report = Report(arguments.report, arguments.rehearse, Redactor(arguments.peer))
    prepare_environment(arguments.rehearse)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            return run(arguments, report, Path(folder))
        except KeyboardInterrupt:
            report.write()
            print(f"interrupted; what was measured is in {arguments.report}", file=sys.stderr)
            return _INTERRUPTED


if __name__ == "__main__":
    sys.exit(main())
