"""Workers on one host divide its cores among those that are computing."""

import gc
import time

import numpy as np
import pytest

from harness.waiting import wait_until
from kvrelay.kernels.cpu import _cpu
from kvrelay.kernels.cpu.cores import SLOTS, find_slot

FOREVER_US = 2**62
GATE_UP = np.random.default_rng(0).standard_normal((64, 4096), np.float32)


def queue_in(folder, cores=4):
    queue = _cpu.Queue(_cpu.instruction_sets()[0])
    if slot := find_slot(folder):
        queue.share_cores(*slot, cores)
    return queue


def slots_in(folder):
    (path,) = folder.iterdir()
    return np.memmap(path, np.int64)


def compute(queue, most_threads=8):
    """How many threads an op got, and its result."""
    out = np.empty((64, 2048), np.float32)
    queue.silu_mul(GATE_UP, out)
    return queue.run(most_threads), out.tobytes()


@pytest.mark.parametrize(
    ("busy", "threads"), [((), 4), ((0,), 2), ((0, 2), 1), ((2, 3), 2), ((0, 2, 3, 4, 5), 1)]
)
def test_busy_workers_get_equal_shares_and_the_same_bits(tmp_path, busy, threads):
    _first, queue = queue_in(tmp_path), queue_in(tmp_path)
    _, expected = compute(queue, most_threads=1)
    slots_in(tmp_path)[list(busy)] = FOREVER_US
    assert compute(queue) == (threads, expected)
    slots_in(tmp_path)[list(busy)] = 0
    assert compute(queue) == (4, expected)
    assert compute(queue, most_threads=3) == (3, expected)


def test_a_claim_is_seen_by_neighbours_and_lapses_by_itself(tmp_path):
    one, other = queue_in(tmp_path), queue_in(tmp_path)
    before_us = time.monotonic() * 1e6
    compute(other)
    assert slots_in(tmp_path)[0] == 0
    assert slots_in(tmp_path)[1] > before_us
    wait_until(lambda: compute(one)[0] == 4, "the claim to lapse")


def test_a_slot_is_reused_when_its_worker_is_gone_and_one_too_many_goes_alone(tmp_path, caplog):
    queues = [queue_in(tmp_path) for _ in range(SLOTS)]
    assert compute(queue_in(tmp_path), most_threads=5)[0] == 5
    assert "set --threads" in caplog.text
    del queues[7]
    gc.collect()
    compute(queue_in(tmp_path))
    assert np.flatnonzero(slots_in(tmp_path)).tolist() == [7]
