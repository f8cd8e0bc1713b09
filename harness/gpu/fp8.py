"""Triton's FP8 cache and FP8 products, against the torch reference."""

from functools import partial

import torch
from torch import Tensor

from harness.gpu import kernels
from harness.gpu.experts import check_experts_bits
from harness.gpu.kernels import Heads, Output, Sequences, exact, noise
from harness.gpu.quantized import KINDS, Kind, QuantizedExperts, random_matrix
from harness.gpu.rig import Checks, Rig
from harness.ops import kv_cache
from kvrelay.kernels import fp8
from kvrelay.kernels.ops import Mixture
from kvrelay.kernels.reference import TorchBackend
from kvrelay.kernels.torch_matrix import TorchMatrix
from kvrelay.kernels.triton import TritonBackend, fp8_matmul

CPU = torch.device("cpu")


def checks(rig: Rig) -> Checks:
    for dtype in rig.pick((torch.bfloat16, torch.float16), (torch.bfloat16,)):
        ops = TritonBackend(rig.device, dtype, True, kv_dtype=fp8.FP8, fp8_activations=True)
        yield f"every number is rounded as by the reference, {dtype}", partial(check_rounding, ops)
        yield f"every code in the cache, {dtype}", partial(check_cache, ops)
        shape = rig.pick(Heads(32, 8, 128, 16), Heads(2, 1, 16, 16))
        sequences = ops, shape, rig.pick((1500, 1, 129), (20, 1)), None
        yield f"attention, {dtype}", partial(kernels.check_attention, *sequences)
        if not rig.rehearsal:  # Its rehearsal is in the kernels' part.
            yield (
                f"its bits in any chunks, {dtype}",
                partial(kernels.check_attention_bits, *sequences),
            )
        for name in rig.pick(("fp8 rows", "fp8 blocks"), ("fp8 rows",)):
            size = rig.pick((300, 2880, 1104), (3, 40, 20))
            yield f"{name}, {dtype}", partial(check_product, ops, KINDS[name], *size)
            size = rig.pick((200, 1024, 768, 16), (4, 24, 16, 2))
            if not rig.rehearsal:
                yield f"{name} experts, {dtype}", partial(check_experts, ops, KINDS[name], *size)


def reference(ops: TritonBackend) -> TorchBackend:
    return TorchBackend(CPU, torch.float32, ops.kv_dtype, fp8_activations=ops.fp8_activations)


def every_number(dtype: torch.dtype) -> Tensor:
    """Of a 16-bit type, with its infinities and NaNs."""
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


def check_rounding(ops: TritonBackend) -> None:
    """In order, a row's numbers lie close. Shuffled, most are far below its largest."""
    numbers = every_number(ops.dtype)
    shuffled = numbers[torch.randperm(len(numbers), generator=torch.Generator().manual_seed(0))]
    x = torch.cat((numbers, shuffled[:16384])).view(-1, 4096)
    ours = fp8_matmul.round_activations(x.to(ops.device)).cpu()
    torch.testing.assert_close(ours, fp8.round_activations(x), rtol=0, atol=0, equal_nan=True)


def check_cache(ops: TritonBackend) -> None:
    """Each FP8 number, each tie between two and what is out of range is stored and read back."""
    sizes = torch.arange(127, dtype=torch.uint8).view(fp8.FP8).float()
    sizes = torch.cat((sizes, (sizes[1:] + sizes[:-1]) / 2, torch.tensor((464, 6e4, torch.inf))))
    values = torch.cat((sizes, -sizes)).view(-1, 64)
    data = Sequences(ops, Heads(1, 1, 64, 16), (1,) * len(values))
    data.qkv[:, -64:] = values
    # A token that is alone attends to its own value.
    found = data.attend(data.queries(), data.rows, None).ours
    assert torch.equal(exact(found), values.clamp(-448, 448).to(fp8.FP8).float())

    data.qkv[0, -1] = torch.nan
    q, cache, theirs = data.queries(), data.cache.to(CPU, copy=True), reference(ops)
    spoiled = data.attend(q, data.rows, None).ours.isnan().any(1)
    assert spoiled.nonzero().flatten().tolist() == [0], "a NaN was lost, or has spread"
    data.cos_sin[:, :32], data.cos_sin[:, 32:] = 1, 0  # So that no sum is rounded in two ways.
    data.qkv[:, 64:128] = values.clamp(-6e4, 6e4)
    data.queries()
    paging, queries = theirs.page(kv_cache(cache), data.placement), torch.empty(q.shape)
    arrays = exact(data.qkv), exact(data.cos_sin), None, None
    theirs.rotate_and_store(*arrays, 0.1, paging, kernels.LAYER, queries)
    torch.testing.assert_close(exact(data.cache), exact(cache), rtol=0, atol=0, equal_nan=True)


def check_product(ops: TritonBackend, kind: Kind, rows: int, inputs: int, outputs: int) -> str:
    """The rows' sizes differ widely, so a scale that two of them shared would show."""
    sizes = torch.logspace(-9, 0, rows, base=2).to(ops.device, ops.dtype)
    x, bias = noise(ops, rows, inputs) * sizes[:, None], noise(ops, outputs, scale=0.01)
    weight, out, theirs = (
        random_matrix(kind, outputs, inputs),
        Output(ops, rows, outputs),
        reference(ops),
    )
    ops.prepare_fp8(matrix := ops.pack(weight, bias))
    ops.linear(x, matrix, out.ours)
    theirs.linear(exact(x), theirs.pack(weight, bias), out.theirs)
    out.check()
    # Activations that were not rounded would be about 3% off.
    error = (exact(out.ours) - out.theirs).norm() / out.theirs.norm()
    assert error < max(torch.finfo(ops.dtype).eps, 3e-3), f"the product is off by {error:.2%}"
    for count in {1, rows // 8 + 1, rows - 1}:
        part = ops.empty(count, outputs)
        ops.linear(x[:count].clone(), matrix, part)
        assert torch.equal(part, out.ours[:count]), f"{count} rows alone have other bits"
    return _summarize(ops, matrix, error)


def check_experts(
    ops: TritonBackend, kind: Kind, rows: int, hidden: int, width: int, count: int
) -> str:
    """The second product's inputs have rounding errors, which round a few to another FP8 number."""
    mixture = Mixture(2, True, range(count), width, limit=7.0)
    experts = QuantizedExperts(count, mixture, hidden, rows, torch.bfloat16)
    experts.kind = kind
    for weight, bias in experts.stacks:
        stack = ops.pack(experts.weights(weight, slice(0, count)), bias.flatten())
        ops.prepare_fp8(stack, count)
    check_experts_bits(ops, experts)
    ours, theirs = (torch.tensor(experts.mix(each)) for each in (ops, reference(ops)))
    error = (ours - theirs).norm() / theirs.norm()
    assert error < (1e-4 if ops.dtype == torch.float32 else 2e-2), f"they are off by {error:.2%}"
    return _summarize(ops, stack, error)


def _summarize(ops: TritonBackend, matrix: TorchMatrix, error: Tensor) -> str:
    kernel = "on the tensor cores" if ops.fp8_products.on_tensor_cores(matrix) else "widened"
    return f"{kernel}, off by {error:.1e}"
