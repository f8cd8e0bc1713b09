"""Starts a service as a fork of a process that has already done its slow imports.

That saves two seconds of CPU for each of a hundred services. From `main` on, a fork runs what any
other start would. `kvrelay up`, its children, ranks and the deployment tests still start afresh.
"""

import atexit
import functools
import importlib
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time

from kvrelay.runtime.garbage import uncollected

# Not NIXL, which reads its environment as it is loaded.
_WORKER = ("kvrelay.worker.service", "kvrelay.runner.runner")
_IMPORTS = {"prefill": _WORKER, "decode": _WORKER, "frontend": ("kvrelay.frontend.service",)}
_READ_LATE = ("KVRELAY_", "UCX_", "OTEL_EXPORTER_", "OTEL_BSP_", "NO_PROXY", "PYTEST_CURRENT_TEST")
"""Variables that no import reads, and in which a fork may therefore differ from its parent."""


def _network():
    return os.readlink("/proc/thread-self/ns/net")


_HOME_NETWORK = _network()


def _read_early(env):
    return {name: value for name, value in env.items() if not name.startswith(_READ_LATE)}


def can_fork(command, env):
    """Only in a test, as benchmarks measure starts, and only where a new start would be alike."""
    return (
        command in _IMPORTS
        and "PYTEST_CURRENT_TEST" in env
        and _read_early(env) == _read_early(os.environ)
        and _network() == _HOME_NETWORK
    )


@functools.cache
class _Parent:
    def __init__(self, imports, env):
        self._lock, self._numbers = threading.Lock(), itertools.count()
        command, pipe = [sys.executable, "-P", __file__, *imports], subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=dict(env), text=True)
        atexit.register(self._process.kill)

    def ask(self, **request):
        with self._lock:
            number = next(self._numbers)
            print(json.dumps([number, request]), file=self._process.stdin, flush=True)
            # A test that timed out may have left its reply unread.
            replies = map(json.loads, self._process.stdout)
            return next(reply for answered, reply in replies if answered == number)


class Fork:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, words, env, cwd, log_path):
        self._words = words
        self._parent = _Parent(_IMPORTS[words[0]], frozenset(_read_early(env).items()))
        self.pid = self._parent.ask(words=words, env=env, cwd=str(cwd or os.getcwd()), log=log_path)
        self.returncode = None

    def poll(self):
        if self.returncode is None:
            self.returncode = self._parent.ask(poll=self.pid)
        return self.returncode

    def wait(self, timeout=None):
        started_s = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - started_s > timeout:
                raise subprocess.TimeoutExpired(self._words, timeout)
            time.sleep(0.02)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    terminate = functools.partialmethod(send_signal, signal.SIGTERM)
    kill = functools.partialmethod(send_signal, signal.SIGKILL)


def _serve():
    """Returns a request in its fork, and None in the parent once the tests have ended."""
    codes = {}
    for line in sys.stdin:
        number, request = json.loads(line)
        if pid := request.get("poll"):
            if pid not in codes and (ended := os.waitpid(pid, os.WNOHANG))[0]:
                codes[pid] = os.waitstatus_to_exitcode(ended[1])
            print(json.dumps([number, codes.get(pid)]), flush=True)
        elif pid := os.fork():
            codes.pop(pid, None)
            print(json.dumps([number, pid]), flush=True)
        else:
            return request
    return None


def _become(words, env, cwd, log):
    with open(os.devnull) as nothing, open(log, "a") as output:
        for descriptor, file in enumerate((nothing, output, output)):
            os.dup2(file.fileno(), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = ["kvrelay", *words]


if __name__ == "__main__":
    with uncollected():
        from kvrelay.cli.main import main

        for name in sys.argv[1:]:
            importlib.import_module(name)
    if order := _serve():
        _become(**order)
        main()
