"""What needs a process of its own: compiling for real GPUs, and `make gpu-check`."""

import json
import os
import re
import runpy
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
SMALLEST_SHARED_BYTES = 99 << 10  # What a program gets on sm_86 and sm_89.


def python(*arguments, **variables):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("capability", ["80", "90"])
def test_triton_kernels_compile_once_for_batches_of_any_size(capability, tmp_path):
    variables = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    variables["DISABLE_PTXAS_OPT"] = "1"  # Nothing below depends on it, and it takes long.
    done = python("-m", "tests.kernels.compiling", capability, **variables)
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]

    sources = "".join(map(Path.read_text, (ROOT / "kernels/kvrelay/kernels/triton").glob("*.py")))
    launched = Counter(set(re.findall(r"\b(_[a-z_]+)\[(?:\(|grid)", sources)))
    # A variant for each model, tile or filter. One for a batch's size would stall a served step.
    launched.update(_attend=4, _rotate_and_store=1, _narrow=1, _grouped_linear=1, _gated=2)
    launched.update(_linear=2, _grouped_linear=2)  # Quantized.
    assert Counter(kernel["name"] for kernel in kernels) == launched
    for kernel in kernels:
        assert kernel["cubin_bytes"] > 0
        assert kernel["shared_bytes"] <= SMALLEST_SHARED_BYTES, kernel
        assert kernel["tensor_cores"] == (
            kernel["name"] in ("_attend", "_linear", "_grouped_linear")
        ), kernel
        if kernel["name"] == "_attend":
            assert kernel["narrow_loads"] == 0, "keys or values are read a number at a time"


def test_triton_gpu_check_rehearses_every_part_without_the_servers_packages():
    # Only the handoff's own processes may import NIXL.
    program = (
        "import sys; from benchmarks.gpu_check.__main__ import main; code = main();"
        "heavy = {'nixl', 'zmq', 'redis', 'transformers', 'kvrelay.kernels.cpu._cpu'};"
        "assert not heavy & set(sys.modules), heavy & set(sys.modules);"
        "sys.exit(code)"
    )
    done = python("-c", program, "--rehearse")
    assert done.returncode == 0, done.stdout + done.stderr
    parts = set(re.findall(r"^ok +(\w+):", done.stdout, re.MULTILINE))
    assert parts == {"kernels", "sampling", "engine", "handoff", "speed", "models"}
    assert "0 failed, 0 skipped" in done.stdout


@pytest.fixture
def gpu_check(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gpu_check", *arguments])
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        with pytest.raises(SystemExit) as stop:
            runpy.run_module("benchmarks.gpu_check", run_name="__main__")
        return stop.value.code, "".join(capsys.readouterr())

    return run


def test_triton_gpu_check_fails_on_a_wrong_kernel_and_skips_the_handoff_without_nixl(
    gpu_check, monkeypatch
):
    monkeypatch.setattr("kvrelay.kernels.triton.rowwise.gelu_mul", lambda x, out: out.zero_())
    monkeypatch.setitem(sys.modules, "nixl", None)
    code, output = gpu_check("--rehearse", "--only", "kernels", "handoff")
    assert code == 1
    assert "FAILED  kernels: GELU" in output
    assert "NIXL is not installed" in output
    assert "1 failed, 1 skipped" in output


def test_triton_gpu_check_says_when_there_is_no_gpu(gpu_check, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    code, output = gpu_check()
    assert code == 2
    assert "gpu-check needs a GPU" in output
