"""Compile FP8's kernels at Llama 3 8B's sizes, with ptxas's optimizer on, and describe each.

python -m tests.kernels.compiling_fp8 [--all] 80 90 prints a line of JSON for each build.
"""

import argparse
import io
import json
import multiprocessing
import re
from contextlib import redirect_stdout
from functools import partial

import torch
import triton

from harness.gpu.kernels import Heads
from harness.gpu.quantized import KINDS, random_matrix
from kvrelay.kernels.fp8 import FP8
from kvrelay.kernels.triton import TritonBackend, fp8_matmul
from kvrelay.kernels.triton.experts import Groups
from kvrelay.kernels.triton.fp8_products import STANDARD_TILE, TILES
from tests.kernels.compiling import CPU, attend, compile_for, describe


def launch(capability, everything):
    """Each product gets batches of several sizes."""
    ops = TritonBackend(CPU, torch.bfloat16, kv_dtype=FP8, fp8_activations=True)
    if everything:
        for shape in (Heads(32, 8, 128, 16), Heads(8, 4, 256, 8), Heads(9, 3, 64, 6)):
            attend(ops, shape)
    tiles = {STANDARD_TILE}.union(*TILES.values()) if everything else {STANDARD_TILE}
    for kind in ("fp8 rows", "fp8 blocks")[: 1 + everything]:
        weight = random_matrix(KINDS[kind], 256, 4096)
        for rows in (1, 3, 16):
            x, out = ops.empty(rows, 4096), ops.empty(rows, 256)
            if capability == 80:
                ops.linear(x, ops.pack(weight, None), out)
                continue
            for tile in tiles:
                fp8_matmul.linear(x, weight, None, out, tile)
            members = torch.zeros(2, rows, dtype=torch.int32)
            groups = Groups(members, members.new_zeros(2))
            fp8_matmul.grouped_linear(x, weight, None, groups, out.view(-1, 128))


def sums_from_zero(ttir):
    zeros = re.findall(r"(%\w+) = arith.constant dense<0\.0+e\+00>", ttir)
    return all(total in zeros for total in re.findall(r"tt\.dot %\w+, %\w+, (%\w+)", ttir))


def report(capability, everything):
    triton.knobs.nvidia.dump_ptxas_log = True
    with redirect_stdout(io.StringIO()) as log:
        kernels = compile_for(capability, partial(launch, capability, everything))
    spills = re.findall(r"(\d+) bytes spill stores", log.getvalue())
    for kernel, spilled in zip(kernels, spills, strict=True):
        ptx = kernel.asm["ptx"]
        facts = {
            "capability": capability,
            "spilled_bytes": int(spilled),
            "fp8_product": "".join(set(re.findall(r"(\w*mma)\S*\.e4m3\.e4m3", ptx))),
            "fp8_instructions": "e4m3" in ptx,
            "sums_from_zero": sums_from_zero(kernel.asm["ttir"]),
        }
        print(json.dumps(describe(kernel) | facts), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("capabilities", type=int, nargs="+")
    parser.add_argument("--all", action="store_true", help="every tile, format and kind of head")
    arguments = parser.parse_args()
    for each in arguments.capabilities:  # A process compiles for one GPU only.
        child = multiprocessing.get_context("fork").Process(
            target=report, args=(each, arguments.all)
        )
        child.start()
        child.join()
        assert child.exitcode == 0
