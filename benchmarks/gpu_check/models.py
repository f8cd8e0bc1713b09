"""Published mixtures of experts, with random weights, served to one client and to many.

Random routers spread tokens more evenly over the experts than trained ones do.
"""

import gc
import time
from functools import partial
from typing import Any

import numpy as np
import torch

from harness.gpu.rig import TINY, Checks, Rig, Served, Skipped, random_prompt, serve
from harness.published import GPT_OSS_20B, QWEN3_30B_A3B
from kvrelay.protocol.sampling import Sampling
from kvrelay.runner.runner import Runner
from kvrelay.runtime.errors import StartupError

_SHRUNK = {key: value for key, value in TINY.items() if key != "model_type"} | {
    "head_dim": 16,
    "layer_types": None,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "num_local_experts": 2,
    "num_experts_per_tok": 1,
}


def checks(rig: Rig) -> Checks:
    for name, config in (("Qwen3-30B-A3B", QWEN3_30B_A3B), ("gpt-oss-20b", GPT_OSS_20B)):
        yield name, partial(time_model, rig, rig.pick(config, config | _SHRUNK))


def time_model(rig: Rig, config: dict[str, Any]) -> str:
    settings = rig.settings(config, **rig.pick({}, {"enforce_eager": True, "kv_blocks": 16}))
    gc.collect()  # The model before this one must have left the GPU.
    torch.cuda.empty_cache()
    try:
        runner = Runner(settings)
    except StartupError as error:
        if str(error).startswith("not enough GPU memory:"):  # Refused, and not wrongly admitted.
            raise Skipped(str(error)) from error
        raise

    def run(clients: int, requests: int, tokens_in: int, tokens_out: int) -> tuple[Served, float]:
        """No two prompts are alike, so none is cached."""
        prompts = [
            random_prompt(tokens_in, config["vocab_size"], tokens_in << 24 | clients << 12 | seed)
            for seed in range(requests)
        ]
        work = [(prompt, Sampling(tokens_out, seed)) for seed, prompt in enumerate(prompts)]
        started_s = time.perf_counter()
        served = serve(runner, settings, work, clients)
        elapsed_s = time.perf_counter() - started_s
        assert [len(answer) for answer in served.answers] == requests * [tokens_out]
        return served, elapsed_s

    tokens_in, tokens_out, long = rig.pick((226, 204, 4096), (2, 2, 3))
    clients, prompts = rig.pick((256, 16), (1, 1))
    alone, _ = run(1, 1, tokens_in, tokens_out)
    _, prefill_s = run(prompts, prompts, long, 1)
    _, crowd_s = run(clients, 2 * clients, tokens_in, tokens_out)
    return (
        f"{runner.model.description}; one stream {1 / np.median(alone.gaps_s):,.0f} tokens/s; "
        f"prompts of {long} at {prompts * long / prefill_s:,.0f} tokens/s; {clients} clients, "
        f"{tokens_in} tokens in and {tokens_out} out, "
        f"{2 * clients * tokens_out / crowd_s:,.0f} output tokens/s"
    )
