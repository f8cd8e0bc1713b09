"""Compile the kernels for a GPU that is not here, as the backend would launch them.

python -m tests.kernels.compiling 90 [--all] prints a line of JSON for each. Triton must not
interpret.
"""

import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from harness.gpu.delta_net import Recurrence
from harness.gpu.kernels import Heads, Sequences
from harness.gpu.quantized import KINDS, random_matrix
from kvrelay.kernels.ops import Mixture
from kvrelay.kernels.triton import TritonBackend, resident, sampling
from kvrelay.models.spec import DeltaNet

CPU = torch.device("cpu")


def compile_for(capability, launch):
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    run, kernels = JITFunction.run, {}

    def only_compile(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        kernels[kernel.hash] = kernel

    JITFunction.run = only_compile
    launch()
    return kernels.values()


def attend(ops, shape, norm=None, rotated=0, sinks=None):
    data = Sequences(ops, shape, (20, 300), rotated)
    data.sinks = sinks
    q = data.store(ops.empty(len(data.rows), data.width), (norm, norm))
    for rows in (data.rows, data.rows[:17], data.last_rows, data.last_rows[1:]):
        data.attend(q, rows, None if len(rows) > 1 else 64)


def multiply_quantized(ops):
    """Each code, and a table of groups. Experts load their tiles as the dense product does."""
    x, mixture = ops.empty(3, 256), Mixture(2, True, range(4), 128)
    for name in ("fp8 blocks", "int4 scattered"):
        ops.linear(x, ops.pack(random_matrix(KINDS[name], 256, 256), None), x)
    gate_up = ops.pack(random_matrix(KINDS["mxfp4"], 256, 256, 4), None)
    down = ops.pack(random_matrix(KINDS["int4"], 256, 128, 4), None)
    workspace = ops.empty(3, mixture.workspace_width(256))
    ops.mix_experts(x, ops.empty(3, 8), gate_up, down, mixture, workspace, x)


def launch_all(variants):
    """Llama 3 8B's sizes in bf16, and batches of many sizes. `variants` adds other models'."""
    ops, fixed = TritonBackend(CPU, torch.bfloat16), TritonBackend(CPU, torch.bfloat16, True)
    ops.stream.processors = 132  # So that contexts are split.
    attend(ops, Heads(32, 8, 128, 16))
    if variants:
        attend(fixed, Heads(32, 8, 128, 16))
        halves = TritonBackend(CPU, torch.float16)
        attend(halves, Heads(9, 3, 64, 16), torch.ones(64), 48, torch.ones(9))
        multiply_quantized(ops)
    matrix = fixed.pack(torch.zeros(256, 4096), torch.zeros(256))
    stacks = [ops.pack(torch.zeros(4 * 256, inputs), None) for inputs in (256, 128)]
    ops.linear(x := ops.empty(3, 256), ops.pack(random_matrix(KINDS["mxfp4"], 256, 256), None), x)
    nets = [Recurrence(DeltaNet(2, 4, 128, 128, 4), [rows] * 2, torch.bfloat16) for rows in (1, 3)]
    for net, layer in zip(nets, (0, 1), strict=True):
        net.run(ops, layer=layer)
    for rows in (1, 3, 16):
        for limit in (None, 7.0):
            mixture, x = Mixture(2, True, range(4), 128, limit), ops.empty(rows, 256)
            workspace = ops.empty(rows, mixture.workspace_width(256))
            ops.mix_experts(x, ops.empty(rows, 8), *stacks, mixture, workspace, x)
        x, logits = ops.empty(rows, 4096), ops.empty(rows, 128256)
        ops.add_rms_norm(x, x, torch.ones(4096), 1e-5, x)
        ops.silu_mul(ops.empty(rows, 28672), ops.empty(rows, 14336))
        ops.gelu_mul(ops.empty(rows, 28672), ops.empty(rows, 14336))
        fixed.linear(x, matrix, ops.empty(rows, 256))
        rules = torch.zeros(rows, sampling.RULE_WIDTH.value, dtype=torch.float64)
        tokens, adjusted = torch.zeros(rows, dtype=torch.int32), logits.float()
        sampling.fill_in(tokens, tokens)
        resident.patch(tokens, tokens)
        resident.penalize(adjusted, rules, tokens, tokens)
        sampling.narrow(adjusted, rules, by_mass=False)
        sampling.narrow(adjusted, rules, by_mass=True)
        sampling.choose(logits, adjusted, rules, tokens)
        sampling.report(logits, rules, tokens, rules.new_empty(rows, 2 * rows))


def describe(kernel):
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "cubin_bytes": len(kernel.asm["cubin"]),
        "shared_bytes": kernel.metadata.shared,
        "tensor_cores": "mma" in ptx,
        "narrow_loads": len(re.findall(r"ld\.global\S*\.[bu]16 ", ptx)),
    }


if __name__ == "__main__":
    for kernel in compile_for(int(sys.argv[1]), lambda: launch_all("--all" in sys.argv)):
        print(json.dumps(describe(kernel)))
