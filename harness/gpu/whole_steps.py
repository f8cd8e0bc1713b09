"""Whole-step graphs against graphs of the forward pass. A rehearsal replays recordings."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from harness.gpu.recording import recorded_graphs
from harness.gpu.rig import LLAMA_3_8B, TINY, Checks, Request, Rig, random_prompt, serve
from kvrelay.kernels.tuner import Untuned
from kvrelay.loading.loader import load_model
from kvrelay.protocol.sampling import Sampling
from kvrelay.runner import probe
from kvrelay.runner.runner import Runner
from kvrelay.runtime.settings import EngineSettings

_SHALLOW = LLAMA_3_8B | {"num_hidden_layers": 2}
_OPTIONS: tuple[dict[str, Any], ...] = (
    {"repetition_penalty": 1.3, "frequency_penalty": -9, "top_k": 9, "logprobs": 1},
    {"logprobs": 0},
    {"presence_penalty": -20, "top_p": 0.5, "logit_bias": ((5, 9.0),)},
    {"temperature": 0, "min_tokens": 999, "stop_token_ids": (1, 2)},
)


def checks(rig: Rig) -> Checks:
    yield "whole-step graphs pass the check at start-up", partial(check_probe, rig)
    if not rig.rehearsal:  # The tests run this one.
        yield "they serve the same bits through preemptions", partial(check_served, rig)


def start(settings: EngineSettings, *, whole: bool) -> Runner:
    """A runner with whole-step graphs or without, whichever is faster."""
    model: Any = load_model(settings)
    model.backend.tuner = Untuned(keeps_incumbents=not whole)
    runner = Runner(settings, model)
    assert has_whole_steps(runner) == whole, "a capture has failed: see the log"
    return runner


def has_whole_steps(runner: Runner) -> bool:
    return type(runner._sampler).__name__ == "GraphSampler"


@contextmanager
def _both(
    rig: Rig, config: dict[str, Any] | None = None, **changes: Any
) -> Iterator[tuple[EngineSettings, list[Runner]]]:
    settings = rig.settings(config or rig.pick(_SHALLOW, TINY), **changes)
    with rig.pick(nullcontext, recorded_graphs)():
        yield settings, [start(settings, whole=whole) for whole in (False, True)]


def check_probe(rig: Rig) -> str:
    """With cuBLAS, whose choice of kernels in a capture is what the probe has to allow for."""
    streams = rig.pick(256, 1)
    sizes = {"max_num_seqs": streams, "max_num_batched_tokens": max(4, streams)}
    with _both(rig, kv_blocks=2 * streams, deterministic=False, **sizes) as (_, runners):
        probes = [(probe.Probe(runner.model, streams), runner.run) for runner in runners]
        expected, found = (steps.answers(run) for steps, run in probes)
        assert probe.close(expected, found), "their tokens or logprobs differ"
        repeats = range(rig.pick(5, 0))
        forward_s, whole_s = (
            min((steps.seconds(run) for _ in repeats), default=0) for steps, run in probes
        )
    return f"its steps take {1e3 * whole_s:.1f} ms, and {1e3 * forward_s:.1f} ms without them"


def check_layers(rig: Rig, config: dict[str, Any]) -> None:
    """For a model with other kinds of layers. No kernels are searched for, which takes minutes."""
    streams = rig.pick(24, 1)
    sizes = {"max_num_seqs": streams, "max_num_batched_tokens": 4 * streams, "kv_blocks": 600}
    with _both(rig, config, deterministic=True, kernel_tuning="off", **sizes) as (_, runners):
        answers = (probe.Probe(runner.model, streams).answers(runner.run) for runner in runners)
        assert probe.same_bits(*answers), "their tokens or logprobs differ"


def check_served(rig: Rig) -> None:
    """The pool is too small for all at once, so that slots and blocks change hands."""
    count, length, vocab_size = rig.pick((40, 60, _SHALLOW["vocab_size"]), (3, 5, 96))
    requests: list[Request] = [
        (
            random_prompt(2 + 3 * seed % length, vocab_size, seed),
            Sampling(length - seed, seed, **_OPTIONS[seed % len(_OPTIONS)]),
        )
        for seed in range(count)
    ]
    sizes = rig.pick({"kv_blocks": 64}, {"kv_blocks": 7, "block_size": 2})
    with _both(rig, deterministic=True, max_num_seqs=count, **sizes) as (settings, runners):
        expected, found = (serve(runner, settings, requests, count, True) for runner in runners)
    resumed = (c for step in found.steps for c in step.chunks if len(c.tokens) > 1 and c.draws)
    assert any(chunk.draws[0].position for chunk in resumed), "no stream was preempted"
    assert found.answers == expected.answers, "their tokens or logprobs differ"
