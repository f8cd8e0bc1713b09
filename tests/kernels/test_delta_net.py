"""Gated DeltaNet on each backend. tests/models/test_accuracy.py checks it against transformers."""

import numpy as np
import pytest
import torch

from harness.gpu.delta_net import Recurrence, check_delta_net
from kvrelay.kernels.cpu.backend import NativeBackend, instruction_sets
from kvrelay.kernels.triton import TritonBackend
from kvrelay.models.spec import DeltaNet


@pytest.mark.parametrize("net", [DeltaNet(2, 4, 16, 128, 4), DeltaNet(3, 3, 5, 21, 1)])
def test_every_instruction_set_agrees_with_the_reference(net):
    recurrence = Recurrence(net, (19, 1, 6), torch.float32)
    for name in instruction_sets():
        check_delta_net(NativeBackend(2, name), recurrence, 2e-4)
    fused = [recurrence.run(NativeBackend(1, name)) for name in instruction_sets()[:-1]]
    assert all(np.array_equal(each, fused[0]) for each in fused)


def test_triton_agrees_with_the_reference():
    recurrence = Recurrence(DeltaNet(2, 4, 6, 10, 4), (5, 1), torch.float32)
    check_delta_net(TritonBackend(torch.device("cpu"), torch.float32), recurrence, 2e-4)
