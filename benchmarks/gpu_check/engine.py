"""Whole steps: graphs against eager, both against the reference, and the same bits in any batch."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from harness.gpu.recording import recorded_graphs
from harness.gpu.rig import (
    LLAMA_3_8B,
    TINY,
    Checks,
    Request,
    Rig,
    Served,
    Skipped,
    hear,
    random_prompt,
    serve,
    spawn,
)
from harness.gpu.whole_steps import check_layers
from kvrelay.kv.layout import KvCache
from kvrelay.loading.loader import load_model
from kvrelay.protocol.sampling import Sampling, Token
from kvrelay.runner.batch import Batch
from kvrelay.runner.runner import Runner
from kvrelay.worker.ranks.collective import join_group

Config = dict[str, Any]

SMALL = LLAMA_3_8B | {
    "vocab_size": 4096,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
_WINDOWS = {"sliding_window": 40, "head_dim": 64}
FAMILIES: dict[str, Config] = {
    "gemma3_text": _WINDOWS | {"sliding_window_pattern": 3, "head_dim": 256},
    "gpt_oss": _WINDOWS | {"num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen3_5_moe_text": {
        "num_hidden_layers": 4,
        "full_attention_interval": 4,
        "head_dim": 256,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    },
}
"""What each changes in SMALL. Between them, they have every kind of layer that Llama lacks."""
_REHEARSED = {
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "head_dim": 16,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
    "num_experts": 1,
}


def checks(rig: Rig) -> Checks:
    yield "graphs give the reference's logprobs", partial(check_accuracy, rig, enforce_eager=False)
    yield "so do eager steps", partial(check_accuracy, rig, enforce_eager=True)
    yield "so do two ranks, which draw the same tokens", partial(check_ranks, rig)
    yield "--deterministic: the same bits in graphs, eager, and alone", partial(check_bits, rig)
    yield "so do steps that run out of memory", partial(check_out_of_memory, rig)
    for family in rig.pick(list(FAMILIES), ["qwen3_5_moe_text"]):
        changes = FAMILIES[family]
        tiny = TINY | {key: _REHEARSED.get(key, value) for key, value in changes.items()}
        config = rig.pick(SMALL | changes, tiny) | {"model_type": family}
        yield f"{family}: the reference's logprobs", partial(check_family, rig, config)
        if not rig.rehearsal:  # The first has been rehearsed above. The tests run the second.
            yield f"{family}: the same bits", partial(check_bits, rig, config)
            yield f"{family}: and in whole-step graphs", partial(check_layers, rig, config)


def _requests(rig: Rig) -> list[Request]:
    """They end at different steps, so the batch passes through several buckets."""
    vocab_size = rig.pick(SMALL, TINY)["vocab_size"]
    options = ({}, {"top_p": 0.9, "top_k": 50}, {"repetition_penalty": 1.2, "presence_penalty": 1})
    return [
        (
            random_prompt(length, vocab_size, index),
            Sampling(rig.pick(8, 2) + index, index, logprobs=1, **options[index % 3]),
        )
        for index, length in enumerate(rig.pick((*range(1, 400, 20), 3000), (5, 2)))
    ]


def _serve(
    rig: Rig,
    clients: int = 99,
    rank: int | None = None,
    config: Config | None = None,
    **changes: Any,
) -> Served:
    fields = {
        "kv_blocks": 6000 if config else 600,
        "max_num_seqs": 24,
        "max_num_batched_tokens": 512,
        # A search for each family's shapes would take most of the check's minutes.
        "kernel_tuning": "off" if config else "auto",
    } | changes
    settings = rig.settings(config or rig.pick(SMALL, TINY), **fields)
    group = None
    if rank is not None:
        group = join_group(settings, rank, os.open(rig.folder / "ranks", os.O_RDWR | os.O_CREAT))
    with rig.pick(nullcontext, recorded_graphs)():
        runner = Runner(settings, load_model(settings, group))
    with _no_hidden_waits(rig):
        served = serve(runner, settings, _requests(rig), clients, keep_steps=True)
    assert any(chunk.follows is not None for step in served.steps for chunk in step.chunks)
    return served


@contextmanager
def _no_hidden_waits(rig: Rig) -> Iterator[None]:
    """Torch raises at any op that waits for the GPU. Waiting for an event is not among them."""
    if not rig.rehearsal:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if not rig.rehearsal:
            torch.cuda.set_sync_debug_mode("default")


def check_accuracy(rig: Rig, enforce_eager: bool) -> str:
    return _score(rig, _serve(rig, dtype="float16", enforce_eager=enforce_eager).answers)


def check_family(rig: Rig, config: Config) -> str:
    """Every expert is chosen, or rounding would choose another at a near tie."""
    if count := config.get("num_experts") or config.get("num_local_experts"):
        config = config | {"num_experts_per_tok": count}
    # Gemma refuses float16.
    dtype = "float32" if config["model_type"] == "gemma3_text" else "float16"
    served = _serve(rig, config=config, dtype=dtype, enforce_eager=rig.rehearsal)
    return _score(rig, served.answers, config, dtype)


def check_ranks(rig: Rig) -> str:
    """Each rank schedules the same steps by itself. Their sums run inside graphs and outside."""
    if not rig.rehearsal and torch.cuda.device_count() < 2:
        raise Skipped("this needs two GPUs")
    with spawn(_rank, (rig, 0), (rig, 1)) as pipes:
        first, second = map(hear, pipes)
    assert first == second, "the ranks' answers differ"
    return _score(rig, first)


def _rank(rig: Rig, rank: int, pipe: Connection) -> None:
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton.runtime.interpreter")
    pipe.send(_serve(rig, rank=rank, dtype="float16", tensor_parallel_size=2).answers)
    pipe.recv()  # The other rank may still need this one, so it stays until it is killed.


def _score(
    rig: Rig, answers: list[list[Token]], config: Config | None = None, dtype: str = "float16"
) -> str:
    """The reference scores each answer, so that one different draw does not end the comparison."""
    fields = {"backend": "torch", "dtype": dtype, "device": "cpu", "kv_blocks": 2000}
    settings = rig.settings(config or rig.pick(SMALL, TINY), **fields)
    reference, errors = Runner(settings), []
    for (prompt, sampling), answer in zip(_requests(rig), answers, strict=True):
        assert len(answer) == sampling.max_tokens
        tokens = prompt + tuple(token.id for token in answer)
        request = tokens, Sampling(1, logprobs=0, score_prompt=True)
        scores = serve(reference, settings, [request], 1).scores[0][-len(answer) :]
        errors += [
            ours.logprob - theirs.logprob for ours, theirs in zip(answer, scores, strict=True)
        ]
    worst = np.abs(errors).max()
    assert worst < 0.03, f"a logprob is off by {worst}"
    return f"at most {worst:.1e} apart over {len(errors)} tokens"


def check_bits(rig: Rig, config: Config | None = None) -> None:
    run = partial(_serve, rig, config=config, deterministic=True)
    graphs = run().answers
    assert run(enforce_eager=True).answers == graphs, "graphs and eager steps differ"
    alone = run(clients=1, max_num_batched_tokens=rig.pick(77, 3)).answers
    assert alone == graphs, "an answer depends on its batch or its chunks"


def check_out_of_memory(rig: Rig) -> str:
    """Larger steps ask torch for more than any GPU has, once their kernels are launched."""
    fields = {"kv_blocks": 600, "max_num_seqs": 24, "max_num_batched_tokens": 512}
    settings = rig.settings(rig.pick(SMALL, TINY), deterministic=True, **fields)
    runner, requests = Runner(settings), _requests(rig)
    expected, launch, failures = serve(runner, settings, requests, 99).answers, runner._launch, []

    def launch_few(batch: Batch, cache: KvCache) -> Any:
        launched = launch(batch, cache)
        if len(batch.rows.tokens) > rig.pick(12, 1):
            failures.append(len(batch.rows.tokens))
            if rig.rehearsal:
                raise torch.OutOfMemoryError
            torch.empty(1 << 42, dtype=torch.uint8, device=rig.device)
        return launched

    runner._launch = launch_few
    assert serve(runner, settings, requests, 99).answers == expected, "the answers differ"
    assert failures, "no step ran out of memory"
    return f"{len(failures)} runs failed"
