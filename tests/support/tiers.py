"""Which tests `make test-fast` runs: those with neither the mark `cluster` nor the mark `slow`.

A `cluster` test needs more than Python: a service, Redis, an outside program or a download. Most
get the mark from their folder or their fixtures. In every run, a test that lacks the mark fails as
soon as it reaches for one of those things, so the mark cannot be forgotten.

A `slow` test takes more than a few seconds. One with "triton" in its id gets that mark,
since Triton's kernels are interpreted or compiled. Others are marked by hand.

An `exhaustive` test is one more costly case of something that another test checks, such as a
further family through a cluster, or a rare scenario that starts or waits for many processes.
`make test` leaves those out, to keep CI under 15 minutes. `make test-all` runs them.
"""

import contextlib
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub.utils import validate_repo_id

from harness.cluster import KVRELAY, Service

CLUSTER_FOLDERS = {"cluster", "deploy"}
CLUSTER_FIXTURES = {"empty_database", "redis", "workers"}
SERVICE_COMMANDS = {"up", "serve", "frontend", "prefill", "decode", "operator"}
SYSTEM_PROGRAMS = {"redis-server", "valkey-server", "docker", "ip", "chromium", "node"}
"""Beside those that scripts/ puts next to Python. Playwright's driver is `node`."""


def exhaustive(*values):
    """A case of a parametrized test."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def derived_marks(item):
    if item.path.parent.name in CLUSTER_FOLDERS or CLUSTER_FIXTURES & set(item.fixturenames):
        yield pytest.mark.cluster
    if "triton" in item.nodeid:
        yield pytest.mark.slow


def _refuse(what):
    pytest.fail(f"a test that {what} needs @pytest.mark.cluster")


def _check_command(words):
    program = Path(words[0])
    fetched = program.parent == Path(sys.executable).parent and program != Path(sys.executable)
    if fetched or program.name in SYSTEM_PROGRAMS:
        _refuse(f"runs {program.name}")
    if words[: len(KVRELAY)] == KVRELAY and SERVICE_COMMANDS.intersection(words):
        _refuse("starts a service")


def _refuse_download(repo_id, **_):
    validate_repo_id(repo_id)  # The real one refuses a bad name before it needs the hub.
    _refuse("downloads")


@contextlib.contextmanager
def without_cluster():
    """Meanwhile, starting a service or an outside program, or a download, fails the test."""
    popen = subprocess.Popen.__init__

    def checked_popen(process, args, *rest, **options):
        _check_command(args.split() if isinstance(args, str) else list(map(str, args)))
        popen(process, args, *rest, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subprocess.Popen, "__init__", checked_popen)
        # A service may be a fork, which Popen does not see.
        patch.setattr(Service, "__init__", lambda *_, **__: _refuse("starts a service"))
        patch.setattr(huggingface_hub, "snapshot_download", _refuse_download)
        yield
