"""How the tests themselves are sorted into tiers and shared between processes."""

import subprocess
import sys
from pathlib import Path

import pytest

from harness.cluster import KVRELAY, Cluster
from kvrelay.loading.checkpoint import locate
from kvrelay.runtime.settings import DEFAULT_MODEL

ROOT = Path(__file__).parents[2]
RECORDING_TEST = """
import os, pathlib

def test_it():
    with open(pathlib.Path(__file__).with_name(os.environ["PYTEST_XDIST_WORKER"]), "a") as file:
        print(__name__, file=file)
"""


@pytest.mark.parametrize(
    ("reach", "refusal"),
    [
        (lambda folder: Cluster(folder).start("decode", help=True), "starts a service"),
        (lambda _: subprocess.run([*KVRELAY, "up", "--help"]), "starts a service"),
        (lambda _: subprocess.run(["redis-server", "--version"]), "runs redis-server"),
        (lambda _: locate(DEFAULT_MODEL, None, weights=False), "downloads"),
    ],
    ids=["harness", "command", "program", "model"],
)
def test_a_test_without_the_cluster_mark_cannot_use_a_cluster(tmp_path, reach, refusal):
    with pytest.raises(pytest.fail.Exception, match=f"{refusal} needs @pytest.mark.cluster"):
        reach(tmp_path)


def test_one_xdist_worker_takes_groups_from_the_back(tmp_path):
    for number in range(8):
        (tmp_path / f"test_{number}.py").write_text(RECORDING_TEST)
    options = ["-p", "tests.support.scheduling", "-n", "2", "--dist", "loadgroup"]
    command = [sys.executable, "-m", "pytest", *options, "--no-loadscope-reorder", tmp_path]

    subprocess.run(command, cwd=ROOT, check=True)

    assert (tmp_path / "gw0").read_text().split()[:2] == ["test_7", "test_6"]
    assert (tmp_path / "gw1").read_text().split()[:2] == ["test_0", "test_1"]
