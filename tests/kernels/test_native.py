"""The native backend's queue, threads and guards."""

import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

from harness.ops import kv_cache
from kvrelay.kernels.cpu.backend import NativeBackend
from kvrelay.kernels.ops import Placement


def zeros(*shape: int) -> Any:
    return np.zeros(shape, np.float32)


def indices(*values: Any) -> Any:
    return np.array(values, np.int32)


def page(ops: NativeBackend, table: list[int], *positions: int) -> Any:
    cache = kv_cache(torch.zeros(3, 1, 2, 2, 4, 8, dtype=torch.float16))
    sequences = np.zeros(len(positions), np.int32)
    return ops.page(cache, Placement(indices(table), sequences, indices(*positions)))


def matrix(ops: NativeBackend) -> Any:
    return ops.pack(torch.ones(5, 8), None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ops: ops.embed(matrix(ops), indices(5), zeros(1, 8)), "outside the vocabulary"),
        (lambda ops: ops.embed(matrix(ops), indices(-1), zeros(1, 8)), "outside the vocabulary"),
        (lambda ops: ops.linear(zeros(2, 8), matrix(ops), zeros(1, 5)), "shapes"),
        (lambda ops: ops.linear(zeros(2, 7), matrix(ops), zeros(2, 5)), "shapes"),
        (lambda ops: ops.silu_mul(zeros(2, 7), zeros(2, 4)), "shapes"),
        (lambda ops: ops.keep_rows(zeros(2, 7), indices(2)), "within the array"),
        (lambda ops: page(ops, [3], 0), "outside the pool"),
        (lambda ops: page(ops, [-1], 0), "outside the pool"),
        (lambda ops: page(ops, [0], 4), "outside its block table"),
        (lambda ops: page(ops, [0], 2, 1), "must ascend"),
        (lambda ops: ops.attend(zeros(1, 8), page(ops, [0], 0), 2, None, 1, zeros(1, 8)), "layer"),
    ],
)
def test_a_bad_index_or_shape_never_reaches_a_kernel(
    call: Callable[[NativeBackend], None], message: str
) -> None:
    with pytest.raises(ValueError, match=message):
        call(NativeBackend())


def test_a_strided_array_is_refused_and_not_copied() -> None:
    ops = NativeBackend()
    with pytest.raises(TypeError):
        ops.linear(zeros(2, 16)[:, ::2], matrix(ops), zeros(2, 5))


def test_ops_queued_before_an_exception_never_run() -> None:
    ops, out = NativeBackend(), zeros(1, 8)
    with pytest.raises(ValueError, match="vocabulary"), ops.queue():
        ops.embed(matrix(ops), indices(0), out)
        ops.embed(matrix(ops), indices(9), out)
    with ops.queue():
        pass
    assert not out.any()


def test_no_item_is_lost_or_repeated_with_more_threads_than_cores() -> None:
    ops = NativeBackend()
    total, one, out = zeros(64, 2048), zeros(64, 2048) + 1, zeros(64, 2048)
    for threads in (2, 4 * len(os.sched_getaffinity(0)), 3, 1, 5):
        ops.threads = threads
        with ops.queue():
            for _ in range(400):
                ops.add_rms_norm(total, one, one[0], 1e-6, out)
    assert (total == 2000).all()


def test_helpers_sleep_between_steps_and_end_with_their_backend() -> None:
    def wait_until(condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    ops, before = NativeBackend(threads=3), set(Path("/proc/self/task").iterdir())
    with ops.queue():
        ops.silu_mul(zeros(64, 4096), zeros(64, 2048))
    helpers = set(Path("/proc/self/task").iterdir()) - before
    assert len(helpers) == 2
    wait_until(lambda: all("(sleeping)" in (task / "status").read_text() for task in helpers))
    del ops
    wait_until(lambda: not any(task.exists() for task in helpers))


def test_python_runs_while_the_kernels_do() -> None:
    ops = NativeBackend()
    count, one, out = zeros(64, 2048), zeros(64, 2048) + 1, zeros(64, 2048)

    def compute() -> None:
        with ops.queue():
            for _ in range(5000):
                ops.add_rms_norm(count, one, one[0], 1e-6, out)

    thread = threading.Thread(target=compute)
    thread.start()
    seen = set()
    while thread.is_alive():
        seen.add(int(count[0, 0]))
    assert seen - {0, 5000}
