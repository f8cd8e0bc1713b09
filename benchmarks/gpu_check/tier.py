"""The host tier: pinned memory, and copies on a stream of their own beside the steps."""

import queue
import threading
import time
from functools import partial

import numpy as np
import torch

from harness.gpu.rig import LLAMA_3_8B, TIMEOUT_S, TINY, Checks, Rig, random_prompt
from harness.ops import kv_cache
from harness.tiered import Tiered
from kvrelay.loading.host_cache import allocate_slots
from kvrelay.protocol.actions import Copied, Copy
from kvrelay.runtime.settings import EngineSettings
from kvrelay.transport.copier import Copier


def checks(rig: Rig) -> Checks:
    yield "blocks come back intact, and touch no others", partial(check_copies, rig)
    yield "a prompt from the tier gives the same bits", partial(check_prompt, rig)


def check_copies(rig: Rig) -> str:
    shape = rig.pick((512, 8, 32, 2, 16, 128), (8, 2, 2, 2, 16, 16))
    # No two blocks are alike.
    pattern = torch.arange(np.prod(shape), dtype=torch.int32, device=rig.device) % 30011
    pattern = pattern.to(torch.int16).view(shape)
    cache, count = kv_cache(pattern.clone()), shape[0] // 2
    size = count * cache.layout.block_bytes
    slots = allocate_slots(EngineSettings(host_cache_gb=size / 1e9), cache)
    assert rig.rehearsal or slots.is_pinned(), "the tier's memory is not pinned"
    copied: queue.SimpleQueue[Copied] = queue.SimpleQueue()
    copier = Copier(cache, slots, copied.put)
    threading.Thread(target=copier.run, daemon=True).start()
    random = np.random.default_rng(0)
    sources, targets = (random.permutation(shape[0])[:count].tolist() for _ in range(2))
    store = Copy(0, tuple(zip(sources, range(count), strict=True)), ())
    load = Copy(1, (), tuple(enumerate(targets)))
    rig.synchronize()

    def gb_per_s(copy: Copy) -> float:
        started_s = time.perf_counter()
        copier.do(copy)
        copied.get(timeout=TIMEOUT_S)
        return size / 1e9 / (time.perf_counter() - started_s)

    out, back = (max(gb_per_s(copy) for _ in range(3)) for copy in (store, load))
    expected = pattern.clone()
    expected[targets] = pattern[sources]
    assert torch.equal(cache.tensor, expected), "the pool does not hold what was stored"
    return f"scattered blocks go out at {out:.1f} GB/s, and come back at {back:.1f} GB/s"


def check_prompt(rig: Rig) -> str:
    config, length = rig.pick((LLAMA_3_8B, 1536), (TINY, 18))
    sizes = rig.pick(
        {"kv_blocks": 104, "host_cache_gb": 2}, {"kv_blocks": 2, "host_cache_gb": 1e-4}
    )
    worker = Tiered(rig.settings(config, deterministic=True, enforce_eager=True, **sizes))
    prompts = [random_prompt(length, config["vocab_size"], seed) for seed in range(2)]

    def timed_round() -> tuple[list[object], list[int], float]:
        """The pool holds one prompt, so each evicts the other."""
        tokens, cached, times_s = [], [], []
        for prompt in prompts:
            started_s = time.perf_counter()
            token, count = worker.first_token(prompt)
            times_s.append(time.perf_counter() - started_s)
            tokens.append(token)
            cached.append(count)
        return tokens, cached, times_s[-1]  # The first may compile kernels.

    computed, _, computing_s = timed_round()
    loaded, cached, loading_s = timed_round()
    assert cached == 2 * [(length - 1) // 16 * 16], f"only {cached} tokens were cached"
    assert worker.scheduler.tier.usage().loaded, "nothing came from the tier"
    assert loaded == computed, "the logprobs differ from those of the computed prompt"
    return (
        f"{length} tokens are computed in {computing_s * 1e3:.1f} ms, and come from the tier in "
        f"{loading_s * 1e3:.1f} ms"
    )
