"""A Llama-3-8B shape with random weights, timed beside what the GPU is measured to allow."""

import time
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from benchmarks.gpu_check import targets
from harness.gpu.rig import (
    LLAMA_3_8B,
    TINY,
    Checks,
    Rig,
    Skipped,
    decode_steps,
    random_prompt,
    serve,
)
from harness.gpu.whole_steps import has_whole_steps
from kvrelay.kernels.ops import Placement
from kvrelay.kernels.triton.stream import Stream
from kvrelay.protocol.sampling import Sampling
from kvrelay.runner.runner import Runner
from kvrelay.scheduling.step import Chunk, Draw, Step

MODES: dict[str, dict[str, Any]] = {
    targets.DEFAULT: {"deterministic": False},
    targets.SAME_BITS: {"deterministic": True},
    targets.FP8: {"deterministic": True, "quantization": "fp8", "kv_cache_dtype": "fp8"},
}


def checks(rig: Rig) -> Checks:
    bench = Bench(rig, targets.DEFAULT)
    yield from _attention_checks(rig, bench)
    yield from _step_checks(rig, bench)
    seqs, length = rig.pick((36, 226), (2, 3))
    yield f"prefill step, {seqs} x {length} tokens", partial(bench.prefill_step, seqs, length)
    if not rig.rehearsal:
        yield "512 clients, the same", partial(bench.clients, 512, 226, 204)


def same_bits_checks(rig: Rig) -> Checks:
    bench = Bench(rig, targets.SAME_BITS)
    yield from _attention_checks(rig, bench)
    yield from _step_checks(rig, bench)


def fp8_checks(rig: Rig) -> Checks:
    yield from _step_checks(rig, Bench(rig, targets.FP8))


def _attention_checks(rig: Rig, bench: "Bench") -> Checks:
    yield "limits", bench.describe_limits
    for seqs, context in rig.pick(((256, 328), (32, 4096), (1, 8000)), ((1, 20),)):
        label = f"decode attention, {seqs} x {context} tokens"
        yield label, partial(bench.decode_attention, seqs, context)
    length = rig.pick(4096, 8)
    yield f"prefill attention, {length} tokens", partial(bench.prefill_attention, length)


def _step_checks(rig: Rig, bench: "Bench") -> Checks:
    """Every mode has these, so that they can be compared."""
    for seqs, context in rig.pick(((256, 328), (1, 8000)), ((2, 20), (1, 20))):
        yield f"decode step, {seqs} x {context} tokens", partial(bench.decode_step, seqs, context)
    seqs, length = rig.pick((2, 4096), (2, 4))
    step = partial(bench.prefill_step, seqs, length, targets.PREFILL_STEP)
    yield f"prefill step, {seqs} x {length} tokens", step
    clients, tokens_in, tokens_out = rig.pick((256, 226, 204), (2, 3, 2))
    label = f"{clients} clients, {tokens_in} tokens in and {tokens_out} out"
    yield label, partial(bench.clients, clients, tokens_in, tokens_out, targets.CLIENTS)


class Bench:
    """In FP8 the limits count its bytes, but still bf16's products."""

    def __init__(self, rig: Rig, mode: str) -> None:
        self._rig, self._mode = rig, mode
        config = rig.pick(LLAMA_3_8B, TINY)
        self._settings = rig.settings(config, **MODES[mode], **rig.pick({}, {"max_num_seqs": 2}))
        self._number_bytes = 1 if mode == targets.FP8 else 2
        self._vocab, hidden = config["vocab_size"], config["hidden_size"]
        self._layers, self._width = config["num_hidden_layers"], hidden
        kv_width = hidden * config["num_key_value_heads"] // config["num_attention_heads"]
        layer = hidden * (2 * hidden + 2 * kv_width + 3 * config["intermediate_size"])
        self._body_weights, self._head_weights = self._layers * layer, hidden * self._vocab
        self._position_bytes = self._number_bytes * 2 * kv_width * self._layers

    @cached_property
    def _limits(self) -> tuple[float, float]:
        """Bytes and FLOPs per second: the better of a read and a copy, and one large product."""
        device, side = self._rig.device, self._rig.pick(8192, 16)
        memory = torch.ones(2, self._rig.pick(1 << 28, 1024), device=device)
        read_s = self._time_s(memory.sum)
        copy_s = self._time_s(lambda: memory[0].copy_(memory[1]))
        a, b, c = torch.randn(3, side, side, dtype=torch.bfloat16, device=device)
        product_s = self._time_s(lambda: torch.mm(a, b.T, out=c))
        return memory.nbytes / min(read_s, copy_s), 2 * side**3 / product_s

    @cached_property
    def _runner(self) -> Runner:
        runner = Runner(self._settings)
        # Zeros would draw less power, and so run faster.
        for blocks in runner.cache.tensor.split(256):
            blocks.copy_(torch.randn_like(blocks, dtype=torch.bfloat16))
        return runner

    def describe_limits(self) -> str:
        bytes_per_s, flops = self._limits
        return f"{bytes_per_s / 1e9:,.0f} GB/s from memory, {flops / 1e12:,.0f} TFLOP/s in bf16"

    def decode_attention(self, seqs: int, context: int) -> str:
        rows = np.arange(seqs, dtype=np.int32)
        placement = Placement(self._tables(seqs, context), rows, np.full_like(rows, context - 1))
        rate = seqs * context * self._position_bytes / self._attention_s(placement)
        self._record(targets.LONE_ATTENTION if seqs == 1 else None, rate / self._limits[0])
        return f"{rate / 1e9:,.0f} GB/s, {rate / self._limits[0]:.0%} of the limit"

    def prefill_attention(self, length: int) -> str:
        rows = np.arange(length, dtype=np.int32)
        placement = Placement(self._tables(1, length), np.zeros_like(rows), rows)
        rate = self._attention_flops(length * (length + 1) // 2) / self._attention_s(placement)
        self._record(targets.PREFILL_ATTENTION, rate / self._limits[1])
        return f"{rate / 1e12:,.0f} TFLOP/s, {rate / self._limits[1]:.0%} of the limit"

    def prefill_step(self, seqs: int, length: int, figure: str | None = None) -> str:
        """The last layer's MLP and attention run only for rows that draw, and count only so."""
        prompt = random_prompt(length, self._vocab, 0)
        step_s = self._time_s(partial(self._run, self._step(seqs, prompt, 0)))
        flops = 2 * self._body_weights * length + self._attention_flops(length * (length + 1) // 2)
        rate = seqs * flops * max(self._layers - 1, 1) / self._layers / step_s
        self._record(figure, seqs * length / step_s)
        return (
            f"{seqs * length / step_s:,.0f} tokens/s, {rate / 1e12:,.0f} TFLOP/s, "
            f"{rate / self._limits[1]:.0%} of the limit"
        )

    def decode_step(self, seqs: int, context: int) -> str:
        step = self._step(seqs, (1,), context - 1)
        step_s, host_s = self._time_s(partial(self._run, step)), []
        for steady in decode_steps(self._runner, seqs, context, self._rig.pick(21, 1)):
            started_s = time.perf_counter()
            wait = self._runner.launch(steady)
            launch_s = time.perf_counter() - started_s
            self._rig.synchronize()
            started_s = time.perf_counter()
            wait()
            host_s.append(launch_s + time.perf_counter() - started_s)
        whole = has_whole_steps(self._runner)
        self._record(targets.LONE_STEP if seqs == 1 else targets.DECODE_STEP, 1e3 * step_s)
        self._record(None if seqs == 1 else targets.HOST, 1e3 * np.median(host_s))
        return (
            f"{1e3 * step_s:.2f} ms {'with' if whole else 'without'} whole-step graphs, "
            f"where the limits allow {1e3 * self._least_s(seqs, seqs * context, seqs):.2f} ms; "
            f"launching and unpacking take the host {1e3 * np.median(host_s):.2f} ms"
        )

    def clients(
        self, clients: int, tokens_in: int, tokens_out: int, figure: str | None = None
    ) -> str:
        requests = [
            (
                random_prompt(tokens_in, self._vocab, clients << 16 | seed),
                Sampling(tokens_out, seed),
            )
            for seed in range(self._rig.pick(3, 1) * clients)
        ]
        runner, started_s = self._runner, time.perf_counter()
        served = serve(runner, self._settings, requests, clients)
        elapsed_s, tokens = time.perf_counter() - started_s, sum(map(len, served.answers))
        assert tokens == len(requests) * tokens_out
        self._record(figure, tokens / elapsed_s)
        least_s = sum(self._least_s(*load) for load in served.loads)
        return (
            f"{tokens / elapsed_s:,.0f} output tokens/s, where "
            f"the limits allow {tokens / least_s:,.0f}; with both roles on this GPU, "
            f"p99 token gap {1e3 * np.percentile(served.gaps_s, 99):.0f} ms"
        )

    def _record(self, figure: str | None, value: float) -> None:
        if figure:
            self._rig.figures[targets.named(self._mode, figure)] = float(value)

    def _least_s(self, rows: int, positions: int, draws: int) -> float:
        """Matrices take their bytes' time or their FLOPs'. Attention then reads the cache once."""
        bytes_per_s, flops = self._limits
        reading_s = self._number_bytes * (self._body_weights + self._head_weights) / bytes_per_s
        computing_s = 2 * (rows * self._body_weights + draws * self._head_weights) / flops
        return max(reading_s, computing_s) + positions * self._position_bytes / bytes_per_s

    def _attention_flops(self, pairs: int) -> int:
        return 4 * pairs * self._width * self._layers

    def _attention_s(self, placement: Placement) -> float:
        """Through every layer, so that the keys come from memory and not from L2."""
        ops = self._runner.model.backend
        scale = self._runner.cache.layout.head_dim**-0.5
        paging = ops.page(self._runner.cache, placement)
        q, out = (ops.empty(len(placement.positions), self._width).normal_() for _ in range(2))

        def every_layer() -> None:
            for layer in range(self._layers):
                ops.attend(q, paging, layer, None, scale, out)

        return self._time_s(Stream(ops.device, brief=True).capture(every_layer))

    def _tables(self, seqs: int, context: int) -> np.ndarray:
        width, blocks = -(-context // self._settings.block_size), self._runner.cache.num_blocks
        if seqs * width > blocks:
            raise Skipped(f"this needs {seqs * width} KV blocks, and only {blocks} fit")
        order = np.random.default_rng(0).permutation(blocks).astype(np.int32)
        return order[: seqs * width].reshape(seqs, width)

    def _step(self, seqs: int, tokens: tuple[int, ...], start: int) -> Step:
        return Step(
            tuple(
                Chunk(tokens, start, tuple(table), Sampling(9, seed), (Draw(0, tokens, ()),))
                for seed, table in enumerate(self._tables(seqs, start + len(tokens)).tolist())
            )
        )

    def _run(self, step: Step) -> None:
        errors = [result.error for result in self._runner.run(step) if result.error]
        assert not errors, errors[0]

    def _time_s(self, work: Callable[[], object]) -> float:
        """The mean of several runs in a row, after one that is not timed."""
        repeats = self._rig.pick(10, 1)
        work()
        self._rig.synchronize()
        started_s = time.perf_counter()
        for _ in range(repeats):
            work()
        self._rig.synchronize()
        return (time.perf_counter() - started_s) / repeats
