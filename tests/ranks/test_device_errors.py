"""A device error on any thread becomes one line, with which the worker exits."""

import queue

import pytest
import torch

from kvrelay.worker.ranks.rank import start_thread
from kvrelay.worker.ranks.wire import RankError


def failure_of(error):
    def body():
        raise error

    failures = queue.SimpleQueue()
    start_thread(body, failures.put)
    return failures.get(timeout=60)


@pytest.mark.parametrize("kind", [torch.AcceleratorError, torch.OutOfMemoryError])
def test_a_device_error_is_one_line(kind):
    failure = failure_of(kind("CUDA error: an illegal memory access\nCompile with..."))
    assert isinstance(failure, RankError)
    assert str(failure) == "the device failed: CUDA error: an illegal memory access"


def test_any_other_error_keeps_its_traceback():
    error = KeyError(3)
    assert failure_of(error) is error
