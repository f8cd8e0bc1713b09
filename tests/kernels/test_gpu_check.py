"""`make gpu-check`: its parts rehearsed, and what it does with one that goes wrong."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tiers import exhaustive

ROOT = Path(__file__).parents[2]
PRELUDE = """
import json, sys
from pathlib import Path
from benchmarks.gpu_check import __main__ as command, running, targets
from benchmarks.gpu_check.parts import PARTS, Part
UNRULY = "tests.kernels.unruly_parts"
"""


def python(program, *arguments, **variables):
    command = [sys.executable, "-c", PRELUDE + program, *map(str, arguments)]
    env = os.environ | variables
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


def gpu_check(*arguments, setup="", **variables):
    return python(f"{setup}\nsys.exit(command.main())", *arguments, **variables)


IN_ONE_PROCESS = """
command.prepare_environment(rehearsal=True)
from harness.gpu.rig import Rig
rig = Rig(True, Path(sys.argv[1]))
def outcomes(name):
    return [each for each in running.run_checks(PARTS[name], rig) if not isinstance(each, str)]

import importlib
names = [name for name in PARTS if name not in ("cluster", "peer", "handoff", "bits", "fp8-speed")]
for name in names:
    importlib.import_module(PARTS[name].module)
quick = sys.argv[2] == "quick"
found = {name: outcomes(name) for name in names if (name in ("kernels", "fp8", "tiles")) == quick}
heavy = {'nixl', 'zmq', 'redis', 'transformers', 'kvrelay.kernels.cpu._cpu'} & set(sys.modules)
from kvrelay.kernels.triton import rowwise
rowwise.gelu_mul = lambda x, out: out.zero_()
from harness.gpu import kernels
checks = kernels.checks
kernels.checks = lambda rig: (check for check in checks(rig) if "GELU" in check[0])
sys.modules["nixl"] = None
print(json.dumps([found, sorted(heavy), outcomes("kernels"), outcomes("handoff")], default=vars))
"""


@pytest.mark.parametrize("parts", ["quick", exhaustive("other")])
def test_triton_parts_that_start_no_server_pass_without_the_servers_packages(tmp_path, parts):
    done = python(IN_ONE_PROCESS, tmp_path, parts)
    assert done.returncode == 0, done.stderr
    found, heavy, wrong_kernel, no_nixl = json.loads(done.stdout.splitlines()[-1])
    expected = {"kernels", "fp8"} if parts == "quick" else {"sampling", "engine", "speed", "models"}
    assert expected <= found.keys()
    for outcomes in found.values():
        assert {each["verdict"] for each in outcomes} == {"ok"}, (outcomes, done.stderr)
    assert not heavy
    assert [each["verdict"] for each in wrong_kernel] == ["FAILED"]
    assert [(each["verdict"], each["detail"]) for each in no_nixl] == [
        ("skipped", "NIXL is not installed")
    ]


@pytest.mark.cluster
@pytest.mark.exhaustive
@pytest.mark.timeout(400)
def test_triton_rehearsal_of_the_other_parts_measures_every_target(tmp_path):
    parts = ("speed", "bits", "fp8-speed", "cluster", "peer", "handoff")
    done = gpu_check("--rehearse", "--report", tmp_path / "report", "--only", *parts)
    report = (tmp_path / "report").read_text()
    assert done.returncode == 0, report
    assert "0 failed, 0 skipped" in report and "not measured" not in report


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_report_outlives_parts_that_go_wrong_and_keeps_no_secret(tmp_path):
    setup = 'PARTS |= {name: Part(UNRULY, 60, name) for name in ("crashes", "leaks")}'
    secrets = {"SOME_TOKEN": "open-sesame", "KVRELAY_REDIS_URL": "redis://127.0.0.1:1"}
    arguments = "--rehearse", "--report", tmp_path / "report", "--only", "crashes", "leaks"

    done = gpu_check(*arguments, setup=setup, HOME=str(tmp_path), **secrets)

    report = (tmp_path / "report").read_text()
    assert done.returncode == 1, done.stderr
    assert "FAILED  crashes: second: the part's process died: Killed" in report
    assert "Failed:\n\n- crashes: second\n- leaks: loud\n" in done.stdout
    assert re.search(r"against the peer +\| 1.25x +\| 1.10x +\| yes", report)
    assert re.search(r"256 streams +\| not measured", report)
    assert "leaks: settings: none" in report
    assert "FAILED  leaks: loud: ValueError: refused <secret>" in report
    assert "connecting to redis://<secret>@<address>:6379 from ~/x" in report
    assert "skipped leaks: unbuilt: kvrelay.bench is not installed" in report
    assert "skipped leaks: lacking: no_such_package is not installed" in report
    assert not re.search(f"sesame|hunter|{re.escape(str(ROOT))}", report)


HANGS = """
import itertools, psutil
from types import SimpleNamespace
from harness.waiting import wait_until
for left_s in (float("inf"), 99):
    running.time = SimpleNamespace(monotonic=lambda: 0)
    rig = {"rehearsal": True, "folder": Path(sys.argv[1])}
    outcomes = running.run_part(Part(UNRULY, 999, "hangs"), rig, rig["folder"] / "log", left_s)
    child = psutil.Process(int(next(outcomes).detail))
    running.time.monotonic = itertools.chain([0, 0], itertools.repeat(998)).__next__
    print(*[f"{each.verdict}: {each.detail}" for each in outcomes])
    wait_until(lambda: not child.is_running() or child.status() == "zombie", "the child's end")
running.time.monotonic = itertools.count(0, 400).__next__
outcomes = running.run_part(Part(UNRULY, 999, "leaks"), rig, rig["folder"] / "other", float("inf"))
print(list(outcomes)[-1].label)
"""


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_part_that_hangs_or_outlasts_the_run_is_ended_with_all_that_it_started(tmp_path):
    done = python(HANGS, tmp_path)
    assert done.returncode == 0, done.stderr
    stuck, late, slow = done.stdout.splitlines()
    assert stuck == "FAILED: it had not ended after 999 s"
    assert "in run_checks" in (tmp_path / "log").read_text(), "the log shows where it was stuck"
    assert late.startswith("skipped: the time was up")
    assert slow == "lacking", "the limit is for each check, and not for their sum"


LEFT_OUT = """
from benchmarks.gpu_check.report import PartReport, Report
report, log = Report(Path(), True, str), Path()
for name in ("engine", "tier"):
    report.parts[name] = PartReport(log, list(running.run_part(PARTS[name], {}, log, left_s=0)))
print(report.summary())
"""


def test_parts_that_were_left_out_for_time_are_named_as_an_option():
    assert python(LEFT_OUT).stdout.endswith("To run the rest: `--only engine tier`\n")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--peer", "sglang"], "a command with {model} and {port}"),
        (["--peer", "no-such-server {model} {port}"], "no-such-server, which is not on PATH"),
        (["--minutes", "nan"], "above 0"),
        (["--report", "no/such/folder/report.md"], "cannot be written"),
        pytest.param([], "gpu-check needs a GPU", marks=pytest.mark.slow),
    ],
)
def test_what_cannot_run_is_refused_at_once(arguments, complaint):
    done = gpu_check(*arguments, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2
    assert complaint in done.stderr
