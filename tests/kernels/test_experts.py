"""The mixture of experts on each backend."""

import numpy as np
import pytest
import torch

from harness.gpu.experts import REFERENCE, Experts, check_experts, check_experts_bits
from kvrelay.kernels.cpu.backend import NativeBackend, instruction_sets
from kvrelay.kernels.ops import Mixture
from kvrelay.kernels.triton import TritonBackend
from tests.support.tiers import exhaustive

PLAIN = Mixture(chosen=3, normalized=True, held=range(7), width=48)
ODD = Mixture(chosen=2, normalized=False, held=range(5), width=21, limit=0.8)
BF16, FP32 = torch.bfloat16, torch.float32


def experts(mixture, hidden, rows, dtype=BF16):
    return Experts(len(mixture.held), mixture, hidden, rows, dtype)


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize(
    ("fixed_point", "tolerance"), [(None, 1e-5), ("int16", 2e-3), ("int8", 5e-2)]
)
def test_native_experts(instruction_set, fixed_point, tolerance):
    ops = NativeBackend(3, instruction_set, fixed_point)
    # More rows for an expert than one slice holds, and more inputs.
    for mixture, hidden, rows in ((PLAIN, 64, 700), (ODD, 601, 40)):
        check_experts(ops, experts(mixture, hidden, rows), tolerance)
        check_experts_bits(ops, experts(mixture, hidden, rows))


@pytest.mark.parametrize(
    ("mixture", "hidden", "rows", "dtype", "tolerance"),
    [(PLAIN, 32, 170, FP32, 3e-5), exhaustive(ODD, 130, 9, torch.float16, 5e-3)],
)
def test_triton_experts(mixture, hidden, rows, dtype, tolerance):
    ops = TritonBackend(torch.device("cpu"), dtype)
    check_experts(ops, experts(mixture, hidden, rows, dtype), tolerance)
    check_experts_bits(ops, experts(mixture, hidden, rows, dtype))


@pytest.mark.parametrize("backend", ["native", "torch", "triton"])
def test_equal_scores_choose_the_first_experts_and_no_other_is_read(backend):
    ops = {
        "native": NativeBackend(),
        "torch": REFERENCE,
        "triton": TritonBackend(torch.device("cpu"), FP32),
    }[backend]
    case = experts(PLAIN, 32, 2, FP32)
    case.scores[:] = 1
    (gate_up, _), (down, _) = case.stacks
    gate_up[3:], down[3:] = torch.nan, torch.nan

    gate, up = (case.x @ gate_up[:3].mT).chunk(2, -1)
    expected = ((gate * gate.sigmoid() * up) @ down[:3].mT).mean(0)
    np.testing.assert_allclose(case.mix(ops), expected, atol=1e-5)


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_a_shared_expert_is_weighed_by_a_sigmoid(instruction_set):
    ops, scores = NativeBackend(1, instruction_set), torch.tensor([[-200.0], [-1], [0], [3], [200]])
    x, delta = torch.randn(2, 5, 37, generator=torch.Generator().manual_seed(0))
    expected = x + scores.sigmoid() * delta
    with ops.queue():
        ops.add_gated(x.numpy(), delta.numpy(), scores.numpy())
    np.testing.assert_allclose(x, expected, atol=1e-6)
