"""Compiling for real GPUs, which needs a process of its own."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.support.tiers import exhaustive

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


@pytest.mark.parametrize("arguments", ["90", exhaustive("80 --all"), exhaustive("90 --all")])
def test_triton_kernels_compile_once_for_batches_of_any_size(arguments, tmp_path):
    variables = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    variables["DISABLE_PTXAS_OPT"] = "1"  # Nothing below depends on it, and it takes long.
    done = python("-m", "tests.kernels.compiling", *arguments.split(), **variables)
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]

    sources = "".join(map(Path.read_text, (ROOT / "kernels/kvrelay/kernels/triton").glob("*.py")))
    launched = Counter(set(re.findall(r"\b(_[a-z_]+)\[(?:\(|grid)", sources)))
    launched -= Counter(["_attend_spans", "_merge_spans", "_linear_by_tma"])  # Only by tuning.
    # A variant for each model, tile or filter. One for a batch's size would stall a served step.
    launched.update(_attend=1, _narrow=1, _linear=1, _grouped_linear=1, _gated=2)
    if "--all" in arguments:
        launched.update(_attend=3, _merge=1, _rotate_and_store=1, _linear=2, _grouped_linear=2)
    launched -= Counter(["_round_rows", "_fp8_linear", "_fp8_grouped_linear"])  # test_triton_fp8.
    assert Counter(kernel["name"] for kernel in kernels) == launched
    for kernel in kernels:
        assert kernel["cubin_bytes"] > 0
        assert kernel["shared_bytes"] <= SMALLEST_SHARED_BYTES, kernel
        assert kernel["tensor_cores"] == (
            kernel["name"] in ("_attend", "_linear", "_grouped_linear")
        ), kernel
        if kernel["name"] == "_attend":
            assert kernel["narrow_loads"] == 0, "keys or values are read a number at a time"
