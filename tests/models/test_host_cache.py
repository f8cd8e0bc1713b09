"""The host tier's real memory and copier, under real models."""

import itertools
import queue
import threading

import pytest
import torch

from harness.checkpoints import write_tiny_checkpoint
from harness.ops import kv_cache
from harness.requests import prompt
from harness.tiered import TIMEOUT_S, Tiered
from kvrelay.loading import host_cache
from kvrelay.loading.host_cache import allocate_slots
from kvrelay.protocol.actions import Copied, Copy
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.settings import EngineSettings
from kvrelay.transport.copier import Copier
from tests.support.families import VARIANTS

SHAPE = (12, 2, 2, 2, 16, 16)
BLOCK_ITEMS = 2 * 2 * 2 * 16 * 16


@pytest.mark.parametrize("variant", ["llama", "gemma3", "qwen3.5"])
def test_kv_windows_and_states_come_back_to_the_bit(tmp_path, variant):
    family, config = VARIANTS[variant]
    folder = write_tiny_checkpoint(tmp_path, family, **config)
    sizes = {"kv_blocks": 8, "host_cache_gb": 0.01, "max_num_batched_tokens": 32}
    worker = Tiered(EngineSettings(model=str(folder), threads=1, **sizes))
    prompts = [tuple(prompt(100, seed)) for seed in range(8)]

    computed, loaded = ([worker.first_token(each) for each in prompts] for _ in range(2))

    assert loaded == [(token, 96) for token, _ in computed]
    assert worker.scheduler.tier.usage().loaded >= 6 * len(prompts) // 2


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16, torch.float32])
def test_blocks_of_any_type_are_copied_as_bytes_and_no_others_change(dtype):
    before = torch.randint(256, (SHAPE[0], BLOCK_ITEMS * dtype.itemsize), dtype=torch.uint8)
    memory = before.clone()
    cache, copied = kv_cache(memory.view(dtype).view(SHAPE)), queue.SimpleQueue()
    slots = allocate_slots(EngineSettings(host_cache_gb=6 * memory[0].nbytes / 1e9), cache)
    copier = Copier(cache, slots, copied.put)
    threading.Thread(target=copier.run, daemon=True).start()

    # Some pairs are neighbours on both sides, and some on only one. Block 3 goes both ways.
    copier.do(Copy(0, ((3, 1), (2, 0), (4, 2), (5, 5), (9, 3)), ((3, 3), (0, 10), (1, 11), (5, 0))))

    assert copied.get(timeout=TIMEOUT_S) == Copied(0)
    assert torch.equal(memory, before[[5, 1, 2, 9, 4, 5, 6, 7, 8, 9, 2, 3]])


def test_ranks_divide_the_size():
    cache = kv_cache(torch.zeros(SHAPE, dtype=torch.float16))
    settings = EngineSettings(host_cache_gb=10 * 2 * BLOCK_ITEMS / 1e9, tensor_parallel_size=2)
    assert len(allocate_slots(settings, cache)) == 5


@pytest.mark.parametrize(
    ("size_gb", "words"), [(10**6, "more than the host can spare"), (1e-12, "less than one KV")]
)
def test_a_size_that_cannot_work_is_refused(size_gb, words):
    with pytest.raises(StartupError, match=f"--host-cache-gb.*{words}"):
        allocate_slots(EngineSettings(host_cache_gb=size_gb), kv_cache(torch.zeros(SHAPE)))


def test_memory_that_another_worker_takes_meanwhile_is_not_fought_over(monkeypatch):
    free_bytes = itertools.chain([10**12] * 2, itertools.repeat(0))
    monkeypatch.setattr(host_cache, "free_host_bytes", free_bytes.__next__)
    with pytest.raises(StartupError, match="not enough memory"):
        allocate_slots(EngineSettings(host_cache_gb=1), kv_cache(torch.zeros(SHAPE)))
