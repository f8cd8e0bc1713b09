"""A replacement's wait for GPU memory, on a clock that only its sleeps advance."""

from types import SimpleNamespace

import pytest
import torch

from kvrelay.loading import waiting
from kvrelay.loading.memory import Sizing, size_gpu_pool
from kvrelay.runtime.errors import StartupError

GB = 10**9


def start(monkeypatch, held_gb, freed_s, asked=None):
    """Return the blocks of a worker with 36 GB of 80, and when it took them."""
    clock = SimpleNamespace(now_s=0.0, monotonic=lambda: clock.now_s)
    clock.sleep = lambda delay_s: setattr(clock, "now_s", clock.now_s + delay_s)

    def free_bytes():
        return (79 - held_gb * (clock.now_s < freed_s)) * GB

    def fit(as_if_free):
        sizes = {"block_bytes": GB, "model_bytes": 16 * GB, "total_bytes": 80 * GB}
        free = as_if_free or free_bytes()
        return Sizing(512, size_gpu_pool(asked, share=0.45, free_bytes=free, **sizes))

    monkeypatch.setattr(waiting, "time", clock)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_bytes(), 80 * GB))
    return waiting.fit_when_free(fit, torch.device("cuda", 0)).blocks, round(clock.now_s)


def test_a_neighbour_within_its_share_causes_no_wait(monkeypatch):
    assert start(monkeypatch, held_gb=36, freed_s=99) == (20, 0)


@pytest.mark.parametrize(("held_gb", "asked"), [(53, None), (72, None), (53, 20)])
def test_a_replacement_gets_its_whole_pool_as_soon_as_it_is_free(monkeypatch, held_gb, asked):
    assert start(monkeypatch, held_gb, freed_s=3, asked=asked) == (20, 3)


def test_it_says_what_it_got_and_why_if_the_memory_stays_taken(monkeypatch, caplog):
    assert start(monkeypatch, held_gb=53, freed_s=99) == (10, waiting.PATIENCE_S)
    assert "10 KV blocks in place of 20, since 54.0 GB of 80.0 GB on cuda:0" in caplog.text


def test_what_does_not_fit_is_refused_with_what_is_really_free(monkeypatch):
    with pytest.raises(StartupError, match=r"7\.0 GB of 80\.0 GB is free"):
        start(monkeypatch, held_gb=72, freed_s=99)
    with pytest.raises(StartupError, match=r"79\.0 GB of 80\.0 GB is free"):
        start(monkeypatch, held_gb=0, freed_s=0, asked=70)
