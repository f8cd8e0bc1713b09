"""What the compiler makes of the tiles that tuning may choose, read from their builds."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tiers import exhaustive

SHARED_BYTES = {"86": 99 << 10, "90": 227 << 10}
"""What a program may have. No card has less than sm_86, and only Hopper is offered more."""


@pytest.mark.parametrize(
    ("capability", "what"),
    [
        ("90", "chief"),
        *(
            exhaustive("90", what)
            for what in ("products", "llama", "llama-fp8", "gpt-oss", "gemma")
        ),
        *(exhaustive("86", what) for what in ("products", "llama")),
    ],
)
def test_triton_tiles_fit_the_card_and_use_its_instructions(capability, what, tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compiling_tiles", capability, what],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    builds = [json.loads(line) for line in done.stdout.splitlines()]
    if what == "chief":  # One build of each, whatever the batch.
        names = [*["_attend_spans"] * 2, "_merge_spans", *["_attend_spans"] * 2, "_linear_by_tma"]
        assert [build["name"] for build in builds] == names
    assert builds
    for build in builds:
        assert build["shared_bytes"] <= SHARED_BYTES[capability], build
        if capability == "90":  # Without wgmma the operands take registers too, and a few spill.
            assert build["spilled_bytes"] == 0, build
        assert build["prefetches"], build
        assert build["tma"] == (build["name"] == "_linear_by_tma"), build
        if build["name"] != "_merge_spans":
            assert build["tensor_cores"], build
            assert build["wgmma"] == (capability == "90" and build["tile"][0] >= 64), build
            # ptxas serializes two builds for heads of 256. They compete on their times like any.
            assert not build["serialized"] or what == "gemma", build
        if build["name"] == "_attend_spans":
            assert build["narrow_loads"] == 0, "keys or values are read a number at a time"
