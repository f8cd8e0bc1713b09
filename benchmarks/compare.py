"""Starts the servers that a TOML file lists, measures them in turn, and stops them.

    python benchmarks/compare.py benchmarks/peers/servers.toml --output out.json --plot out.png

docs/bench.md describes the file.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

import httpx
import msgspec
from pydantic import ValidationError

from kvrelay.bench.interrupts import Interrupts
from kvrelay.bench.outputs import Outputs
from kvrelay.bench.results import Results
from kvrelay.bench.session import Target, run_session
from kvrelay.bench.settings import MeasureSettings
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.http import listen
from kvrelay.runtime.process import ending_signals

HOST = "127.0.0.1"
START_S, STOP_S = 900, 15
MOST_STARTS = 3


class Server(msgspec.Struct, forbid_unknown_fields=True, dict=True):
    label: str
    command: str
    port: int
    ready: str = "/health"
    pause: bool = True
    needs: list[str] = []
    same_answers_as: str | None = None
    bench: dict[str, object] = {}

    def __post_init__(self):
        self.process, self.starts = None, 0

    @property
    def url(self):
        return f"http://{HOST}:{self.port}"

    def start(self):
        self.starts += 1
        # Whatever held the port would be measured in this server's name.
        listen(HOST, self.port).close()
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
        with self.interrupts.deferred():  # Or else `stop` might not know of the process.
            self.process = subprocess.Popen(
                ["bash", "-c", self.command],
                env=os.environ | {"PORT": str(self.port), "HERE": str(self.folder), "PATH": path},
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def wait_until_ready(self):
        deadline_s = time.monotonic() + START_S
        while self.process.poll() is None and time.monotonic() < deadline_s:
            with contextlib.suppress(httpx.TransportError):
                if httpx.get(self.url + self.ready, trust_env=False).is_success:
                    return
            time.sleep(0.25)
        self.kill()
        raise StartupError(f"it did not become ready. {self.last_words()}")

    def last_words(self):
        self.log.seek(0)
        return "Its output ends:\n" + self.log.read()[-2000:].decode(errors="replace")

    @contextlib.contextmanager
    def awake(self):
        """Starts the server if it is not running, which is also the way back from a crash."""
        if self.process and self.process.poll() is not None:
            self.kill()
            print(f"{self.label} has exited. {self.last_words()}", file=sys.stderr)
        if self.process is None:
            if self.starts == MOST_STARTS:
                raise StartupError(f"it has been started {MOST_STARTS} times already")
            self.start()
            self.wait_until_ready()
            print(f"{self.label} is ready", file=sys.stderr)
        self.send(signal.SIGCONT)
        try:
            yield
        finally:
            if self.pause:
                self.send(signal.SIGSTOP)

    def kill(self):
        self.send(signal.SIGKILL)
        self.process.wait()
        self.process = None

    def send(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


class Plan(msgspec.Struct, forbid_unknown_fields=True):
    server: list[Server]
    bench: dict[str, object] = {}


@contextlib.contextmanager
def supervising(servers, folder, interrupts):
    """Each starts at its first use, so that no two compete for the cores while they load."""
    with contextlib.ExitStack() as logs:
        for server in servers:
            server.folder, server.log = folder, logs.enter_context(tempfile.TemporaryFile("a+b"))
            server.interrupts = interrupts
        try:
            yield
        finally:
            with interrupts.deferred():
                stop([server for server in servers if server.process])


def stop(servers):
    for server in servers:
        server.send(signal.SIGTERM)
        server.send(signal.SIGCONT)
    deadline_s = time.monotonic() + STOP_S
    for server in servers:
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.process.wait(max(0, deadline_s - time.monotonic()))
        server.kill()


def read_plan(path, only):
    try:
        plan = msgspec.convert(tomllib.loads(Path(path).read_text(encoding="utf-8-sig")), Plan)
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise StartupError(f"{path}: {error}") from None
    labels, ports = [s.label for s in plan.server], {s.port for s in plan.server}
    if not len(labels) == len(set(labels)) == len(ports):
        raise StartupError(f"{path}: each server needs a label and a port of its own")
    references = {server.same_answers_as for server in plan.server} - {None}
    if unknown := {*only, *references} - set(labels):
        raise StartupError(f"{path} has no server {unknown.pop()!r}; it has {labels}")
    chosen = []
    for server in plan.server:
        if only and server.label not in only:
            continue
        if unset := [name for name in server.needs if not os.environ.get(name)]:
            print(f"leaving out {server.label}: {', '.join(unset)} not set", file=sys.stderr)
        else:
            chosen.append(server)
    if not chosen:
        raise StartupError("no server is left to measure")
    return chosen, plan.bench


def target(server, common, overrides):
    given = (*common.items(), *server.bench.items(), *overrides)
    try:
        settings = MeasureSettings(**{name.replace("-", "_"): value for name, value in given})
    except ValidationError as error:
        first = error.errors()[0]
        raise StartupError(f"{server.label}: {first['loc'][0]}: {first['msg']}") from None
    return Target(server.label, server.url, settings, server.awake)


def answers_agree(results, label, other):
    """Says how two servers' answers to the same text compare. None in common is no agreement."""
    ours, theirs = (
        [
            pair
            for s in results.servers
            if s.label == name
            for r in s.runs
            for pair in r.answers.items()
        ]
        for name in (label, other)
    )
    pairs = [(one, two) for key, one in ours for same, two in theirs if key == same]
    differing = [(one, two) for one, two in pairs if one != two]
    print(f"{label}: {len(pairs) - len(differing)} of {len(pairs)} answers equal those of {other}")
    for one, two in differing:
        at = next(at for at in range(len(one) + 1) if one[at : at + 1] != two[at : at + 1])
        print(f"  from character {at}: {one[at : at + 40]!r}, not {two[at : at + 40]!r}")
    return bool(pairs) and not differing


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("servers", help="the TOML file")
    parser.add_argument("--output", help="the JSON file, rewritten after every measurement")
    parser.add_argument("--plot", help="the picture")
    for flag, metavar, text in (
        ("--only", "LABEL", "measure only this server"),
        ("--load", "JSON", "add to these earlier results"),
        ("--set", "NAME=VALUE", "an option of `kvrelay bench`, for every server"),
    ):
        parser.add_argument(flag, action="append", default=[], metavar=metavar, help=text)
    options = parser.parse_args()
    interrupts = Interrupts(ending_signals())

    servers, common = read_plan(options.servers, options.only)
    overrides = [item.partition("=")[::2] for item in options.set]
    targets = [target(server, common, overrides) for server in servers]
    outputs = Outputs(options.output, options.plot)
    results = Results.of_files(options.load)
    with supervising(servers, Path(options.servers).resolve().parent, interrupts):
        status = run_session(targets, results, outputs, interrupts, leave_out=True)
    agreed = [
        answers_agree(results, s.label, s.same_answers_as) for s in servers if s.same_answers_as
    ]
    return status or int(not all(agreed))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except StartupError as error:
        sys.exit(f"compare: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
