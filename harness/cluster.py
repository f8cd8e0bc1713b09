"""Real kvrelay processes on loopback, and a client's view of them."""

import contextlib
import functools
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil

from harness.forking import Fork, can_fork
from harness.http import NO_TLS, get
from harness.ports import free_port
from harness.waiting import wait_until
from kvrelay.runtime.clock import HEARTBEAT_S

KVRELAY = [sys.executable, "-m", "kvrelay.cli"]


def flags(**options):
    """`kv_blocks=8` is `--kv-blocks 8`. True is a bare flag, and None is left out."""
    words = []
    for name, value in options.items():
        if value is not None:
            words.append("--" + name.replace("_", "-"))
            words += [] if value is True else [str(value)]
    return words


class Service:
    """One kvrelay command, with its output in a file."""

    def __init__(self, command, log_path, *, env=None, program=KVRELAY, cwd=None, **options):
        self.command, self.port, self._log_path = command, options.get("port"), Path(log_path)
        clean = {name: value for name, value in os.environ.items() if "KVRELAY_" not in name}
        words, env = [command, *flags(**options)], clean | (env or {})
        with self._log_path.open("w") as log:
            if program == KVRELAY and can_fork(command, env):
                self.process = Fork(words, env, cwd, log.name)
            else:
                self.process = subprocess.Popen(
                    [*program, *words], env=env, cwd=cwd, stdout=log, stderr=subprocess.STDOUT
                )
        self.pid = self.process.pid

    @property
    def log(self):
        return self._log_path.read_text()

    def wait_for_log(self, pattern):
        def found():
            exited = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not exited, f"kvrelay {self.command} exited:\n{self.log}"
            return match

        return wait_until(found, f"{pattern!r} in the log of kvrelay {self.command}")

    @property
    def id(self):
        return self.wait_for_log(rf"{self.command}-[0-9a-f]{{12}}")[0]

    @property
    def control_address(self):
        return self.wait_for_log(r"tcp://[\d.]+:\d+")[0]

    @property
    def probe_url(self):
        host, port = self.wait_for_log(r"tcp://([\d.]+):\d+ with probes on port (\d+)").groups()
        return f"http://{host}:{port}"

    def metric(self, name):
        """Of a worker. See `Endpoint.metric`."""
        return _metric(get(f"{self.probe_url}/metrics"), name)

    def send(self, number):
        self.process.send_signal(number)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Endpoint:
    """A frontend, as clients and operators see it."""

    def __init__(self, port, key=None, host="127.0.0.1"):
        self.url = f"http://{host}:{port}"
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=120, limits=limits, **NO_TLS
        )
        self._key = key

    @functools.cached_property
    def openai(self):
        import openai  # It takes a second, and most tests do without it.

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self._key or "-", max_retries=0)

    @functools.cached_property
    def anthropic(self):
        import anthropic

        return anthropic.Anthropic(base_url=self.url, api_key=self._key or "-", max_retries=0)

    def workers(self, role=None):
        try:
            workers = self.http.get("/workers").raise_for_status().json()["workers"]
        except httpx.TransportError:
            return []
        return [worker for worker in workers if role in (None, worker["role"])]

    def record(self, request_id):
        return self.http.get(f"/v1/requests/{request_id}").raise_for_status().json()

    def complete(self, **body):
        reply = self.http.post("/v1/completions", json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def metric(self, name):
        """The sum of the samples whose name and labels start with `name`."""
        return _metric(self.http.get("/metrics"), name)

    def wait_for_pools(self, prefill, decode):
        """Wait until exactly this many workers are known, and all of them are ready and awake."""

        def complete():
            workers = self.workers()
            roles = sorted(w["role"] for w in workers if w["state"] == "ready" and _awake(w["pid"]))
            return (
                len(workers) == len(roles) and roles == ["decode"] * decode + ["prefill"] * prefill
            )

        wait_until(complete, f"{prefill} prefill and {decode} decode workers")

    def wait_until_idle(self):
        """Wait until no worker has a request or holds a block."""
        seen = []
        # The figures come with heartbeats, so the first ones seen may predate the last request.
        fresh_s = time.monotonic() + 2 * HEARTBEAT_S

        def idle():
            seen[:] = self.workers()
            return (
                time.monotonic() > fresh_s
                and seen
                and not any(
                    w["running"]
                    or w["waiting"]
                    or w["blocks"]["held"]
                    or w["blocks"]["quarantined"]
                    for w in seen
                )
            )

        try:
            wait_until(idle, "every block to return", timeout_s=30)
        except TimeoutError as error:
            raise AssertionError(f"blocks or requests are left: {seen}") from error


@contextlib.contextmanager
def frozen(pids):
    """Stop these processes meanwhile. They may be killed."""
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


def _metric(reply, name):
    return sum(float(line.split()[-1]) for line in reply.text.splitlines() if line.startswith(name))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _awake(pid):
    try:
        return psutil.Process(pid).status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED)
    except psutil.NoSuchProcess:
        return False


class Cluster(contextlib.AbstractContextManager):
    """Starts services that share some options, and kills them all at the end."""

    def __init__(self, log_folder, *, env=None, **options):
        self._log_folder, self._env, self._options = Path(log_folder), env or {}, options
        self.services = []

    def start(self, command, *, env=None, **options):
        log_path = self._log_folder / f"{len(self.services)}-{command}.log"
        if command in ("prefill", "decode"):
            options.setdefault("threads", 1)
        service = Service(command, log_path, env=self._env | (env or {}), **self._options | options)
        self.services.append(service)
        return service

    def frontend(self, key=None, **options):
        """Start a frontend. The endpoint's `service` is its process."""
        return self._serve("frontend", "serving", key, options)

    def up(self, key=None, **options):
        return self._serve("up", "kvrelay is ready", key, options)

    def _serve(self, command, ready_line, key, options):
        service = self.start(command, **{"port": free_port()} | options)
        host = (self._options | options).get("host", "127.0.0.1")
        service.wait_for_log(ready_line)
        endpoint = Endpoint(service.port, key, host)
        endpoint.service = service
        return endpoint

    def __exit__(self, *error):
        for service in self.services:
            if service.command == "up" and service.process.poll() is None:
                service.send(signal.SIGINT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    service.process.wait(30)
            service.kill()
        crashes = [service.log for service in self.services if "Traceback" in service.log]
        assert not crashes, crashes[0][-4000:]
