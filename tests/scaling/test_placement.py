"""Which GPUs `up` gives its workers, at the start and when a pool is resized."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.operator.driver import DriverError
from kvrelay.operator.gpu_slices import spread
from kvrelay.operator.local import LocalDriver


@pytest.mark.parametrize(
    ("sizes", "gpus", "expected"),
    [
        ([1, 1], range(1), [(0, 0.5), (0, 0.5)]),
        ([1, 1], range(8), [(0, 1), (1, 1)]),
        ([1, 1], range(3, 4), [(3, 0.5), (3, 0.5)]),
        ([1, 1, 1], range(2), [(0, 0.5), (1, 1), (0, 0.5)]),
        ([1, 2, 1], range(4), [(2, 1), (0, 1), (3, 1)]),
        ([2, 1], range(2), [(0, 0.5), (0, 0.5)]),
    ],
)
def test_workers_spread_out_and_divide_the_memory_that_they_share(sizes, gpus, expected):
    assert [(each.gpus.start, each.share) for each in spread(sizes, gpus)] == expected


@given(st.lists(st.sampled_from([1, 2, 4]), min_size=1, max_size=8), st.integers(4, 8))
def test_no_gpu_is_overbooked_or_shared_without_need(sizes, count):
    slices = spread(sizes, range(count))

    assert [len(each.gpus) for each in slices] == sizes
    for gpu in range(count):
        assert sum(each.share for each in slices if gpu in each.gpus) <= 1 + 1e-9
    assert all(each.share == 1 for each in slices) == (sum(sizes) <= count)


class Process:
    trouble = None

    def __init__(self, role, number, gpu_slice):
        self.name, self.gpu = f"{role}-{number}", gpu_slice.gpus.start
        self.started, self.draining, self.drained = (asyncio.Event() for _ in range(3))

    async def keep_alive(self):
        self.started.set()
        await asyncio.Event().wait()

    async def drain(self):
        self.draining.set()
        await self.drained.wait()


def test_a_gpu_changes_pools_only_once_its_worker_has_drained():
    async def scenario():
        sizes, ranks = {"prefill": 2, "decode": 1}, {"prefill": 1, "decode": 1}
        driver = LocalDriver(sizes, ranks, range(4), Process, lambda processes: None)
        running = asyncio.create_task(driver.run())
        with pytest.raises(DriverError, match="no GPU has memory left for another decode"):
            await driver.resize({"prefill": 1, "decode": 4})
        assert await driver.sizes() == sizes

        await driver.resize({"prefill": 1, "decode": 3})
        _, leaving, _, heir, other = driver.processes
        assert (leaving.gpu, heir.gpu, other.gpu) == (1, 1, 3)
        await leaving.draining.wait()
        await other.started.wait()
        assert not heir.started.is_set()
        leaving.drained.set()
        await heir.started.wait()
        names = [process.name for process in driver.processes]
        assert names == ["prefill-0", "decode-0", "decode-1", "decode-2"]
        running.cancel()

    asyncio.run(asyncio.wait_for(scenario(), 60))
