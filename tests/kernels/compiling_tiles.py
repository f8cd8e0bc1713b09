"""Compile the tiles among which a worker chooses, with ptxas's optimizer on, and describe each.

python -m tests.kernels.compiling_tiles 90 llama prints a line of JSON for each build.
"""

import io
import json
import re
import sys
from contextlib import redirect_stdout
from dataclasses import replace

import torch
import triton

from harness.gpu.quantized import KINDS, random_matrix
from kvrelay.kernels.triton import TritonBackend, attention_tuning, matmul, product_tuning
from kvrelay.kernels.triton.attention import Kernels
from kvrelay.kernels.triton.attention_tuning import Model, Probe
from kvrelay.kernels.triton.span_attention import Tile
from kvrelay.kv.layout import KvLayout
from tests.kernels.compiling import CPU, compile_for, describe

BF16 = torch.bfloat16
LLAMA = Model(KvLayout(BF16, 32, 8, range(8), 128, 16), BF16, 32, (None,), None)
MODELS = {
    "llama": LLAMA,
    "llama-fp8": replace(LLAMA, layout=replace(LLAMA.layout, dtype=torch.float8_e4m3fn)),
    "gpt-oss": Model(replace(LLAMA.layout, head_dim=64), BF16, 64, (128,), torch.ones(64)),
    "gemma": replace(LLAMA, layout=replace(LLAMA.layout, head_dim=256), heads=16),
}


def attend(model, fixed_order, prompts, singles):
    group = model.heads // len(model.layout.heads)
    Probe(model, CPU).compile(Kernels(fixed_order, group, prompts, singles, singles))


def multiply(weight, tiles):
    outputs, inputs = weight.shape
    for tile in tiles:
        for rows in (1, 3, 16):
            x, out = torch.empty(rows, inputs, dtype=BF16), torch.empty(rows, outputs, dtype=BF16)
            matmul.linear(x, weight, None, out, tile)


def launch(what, hopper):
    TritonBackend(CPU, BF16)  # It sets the compiler's options.
    floats = torch.empty(4096, 4096, dtype=BF16)
    if what == "chief":  # The tile that defines the bits, and each kernel's largest.
        attend(LLAMA, True, Tile(128, 8, 5), Tile(64, 4, 3))
        attend(MODELS["llama-fp8"], True, Tile(64, 4, 3), Tile(64, 4, 3))
        multiply(floats, product_tuning.tiles_for(floats, hopper)[-1:])
    elif what == "products":
        for weight in (floats, random_matrix(KINDS["int4"], 256, 4096)):
            multiply(weight, product_tuning.tiles_for(weight, hopper))
    else:
        model = MODELS[what]
        prompts, singles = (attention_tuning.tiles_for(model, hopper, is_) for is_ in (True, False))
        for tile in singles:
            attend(model, True, prompts[0], tile)
        for tile in prompts:
            for fixed_order in (False, True):
                attend(model, fixed_order, tile, singles[0])


def main(capability, what):
    triton.knobs.nvidia.dump_ptxas_log = True
    with redirect_stdout(io.StringIO()) as log:
        kernels = compile_for(capability, lambda: launch(what, capability == 90))
    reports = re.split(r"(?<=Used )(\d+) registers", log.getvalue())
    for kernel, report, registers in zip(kernels, reports[:-1:2], reports[1::2], strict=True):
        ptx = kernel.asm["ptx"]
        constants = {
            kernel.src.fn.arg_names[index]: value
            for (index, *_), value in kernel.src.constants.items()
        }
        facts = {
            "tile": [
                constants.get("TILE_M"),
                kernel.metadata.num_warps,
                kernel.metadata.num_stages,
            ],
            "folds": constants.get("FOLDS"),
            "registers": int(registers),
            "spilled_bytes": int(re.search(r"(\d+) bytes spill stores", report)[1]),
            "wgmma": "wgmma.mma_async" in ptx,
            "serialized": "instructions are serialized" in report,
            "tma": "cp.async.bulk.tensor" in ptx,
            "prefetches": "cp.async" in ptx,
        }
        print(json.dumps(describe(kernel) | facts))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
