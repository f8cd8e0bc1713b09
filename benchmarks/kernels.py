"""Time each native kernel, and whole steps, beside this machine's measured limits.

python benchmarks/kernels.py [--threads 1] [--model M] [--only linear attention rows sampler steps]
                             [--quantization int8 | --exact-weights]

A shared machine's speed drifts, so the limits are measured again between a kernel's repeats. The
FLOP limits are the best of the whole run so far, and the read limit the best of those repeats.
"""

import argparse
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch

from harness.ops import GivenLogits
from kvrelay.kernels import pages
from kvrelay.kernels.cpu import _cpu
from kvrelay.kernels.cpu.backend import NativeBackend
from kvrelay.kernels.ops import Floats, Placement
from kvrelay.models.config import read_config
from kvrelay.models.table import WHOLE, matrix_shapes
from kvrelay.protocol.sampling import Sampling
from kvrelay.runner.runner import Runner
from kvrelay.runtime.settings import DEFAULT_MODEL, EngineSettings
from kvrelay.scheduling.step import Chunk, Draw, Step

SECTIONS = ("linear", "attention", "rows", "sampler", "steps")
BLOCK_SIZE = 16
CHUNK = 256
POOL_BLOCKS = 512
GREEDY = Sampling(1, temperature=0)
# Data that a real step reads once must come from memory here too, and not from the last cache.
STREAM_BYTES = 256 << 20
BURN_ROUNDS = 5_000_000


class Bench:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.repeats: int = arguments.repeats
        self.clock = time.process_time if arguments.cpu_time else time.perf_counter
        self.settings = EngineSettings(
            model=arguments.model,
            threads=arguments.threads,
            kv_blocks=POOL_BLOCKS,
            quantization=arguments.quantization,
            exact_weights=arguments.exact_weights,
            private_weights=True,
        )
        self.runner = Runner(self.settings)
        assert isinstance(self.runner.model.backend, NativeBackend)
        self.ops: NativeBackend = self.runner.model.backend
        self.model = self.runner.model.decoder.spec
        self.heads, self.kv = self.model.attention[0], self.runner.cache.layout
        self.random = np.random.default_rng(0)
        shapes = matrix_shapes(read_config(self.runner.model.folder).table, WHOLE)
        self.layer_shapes = {slot[2:]: shape for slot, shape in shapes.items() if slot[:2] == "0."}
        for block in self.runner.cache.tensor:
            block.normal_()
        self.memory = pages.reserve(STREAM_BYTES)
        self.memory[:] = 1
        self.pool = ThreadPoolExecutor(self.ops.threads)
        self.best_flops = [0.0, 0.0]

    def time_s(self, work: Callable[[], object]) -> float:
        start = self.clock()
        work()
        return self.clock() - start

    def limits(self) -> tuple[float, float, float]:
        """FLOP/s in fp32 and in int16, and bytes/s, from loops that only multiply or only read."""
        isa, threads = self.ops.instruction_set, self.ops.threads
        parts = np.array_split(self.memory, threads)

        def rate(loop: Callable[[Any], float], shares: list[Any]) -> float:
            start = self.clock()
            return sum(self.pool.map(loop, shares)) / (self.clock() - start)

        fp32, int16 = self.best_flops = [
            max(best, rate(partial(_cpu.burn, isa, fixed_point), [BURN_ROUNDS] * threads))
            for best, fixed_point in zip(self.best_flops, (False, True), strict=True)
        ]
        return fp32, int16, max(rate(partial(_cpu.drain, isa, way), parts) for way in (False, True))

    def report(
        self, name: str, work: Callable[[], object], times: int, flops: float = 0, size: float = 0
    ) -> None:
        """`work` does the thing `times` times. The best of it is set against the best limits."""
        runs = [
            (self.time_s(work) / times, self.limits() if flops else (0, 0, 0))
            for _ in range(self.repeats)
        ]
        seconds = min(seconds for seconds, _ in runs)
        line = f"{name:<44}{seconds * 1e3:>10.3f}"
        if flops:
            fp32, int16, read = np.max([limits for _, limits in runs], axis=0)
            speed, traffic = flops / seconds, size / seconds
            line += f"{speed / 1e9:>9.1f}{speed / fp32:>9.0%}{speed / int16:>9.0%}"
            line += f"{traffic / 1e9:>9.1f}{traffic / read:>9.0%}" if size else ""
        print(line, flush=True)

    def report_op(
        self, name: str, op: Callable[[Any], None], items: list[Any], *cost: float
    ) -> None:
        """One op, from a queue that runs it for each item."""

        def work() -> None:
            with self.ops.queue():
                for item in items:
                    op(item)

        self.report(name, work, len(items), *cost)

    def noise(self, rows: int, width: int) -> Floats:
        array = self.ops.empty(rows, width)
        array[:] = self.random.standard_normal(array.shape, np.float32)
        return array

    def tables(self, sequences: int, context: int) -> list[list[int]]:
        """Scattered blocks, as in a pool that has been in use."""
        blocks = self.random.permutation(POOL_BLOCKS)[: sequences * math.ceil(context / BLOCK_SIZE)]
        tables: list[list[int]] = blocks.reshape(sequences, -1).tolist()
        return tables

    def paging(self, sequences: int, rows: int, context: int) -> _cpu.Paging:
        placement = Placement(
            np.array(self.tables(sequences, context), np.int32),
            np.arange(sequences, dtype=np.int32).repeat(rows),
            np.tile(np.arange(context - rows, context, dtype=np.int32), sequences),
        )
        return self.ops.page(self.runner.cache, placement)

    def attention_cost(self, rows: int, context: int) -> tuple[float, float]:
        """FLOPs and bytes, for one layer of one sequence."""
        pairs = rows * (context - (rows - 1) / 2)
        size = self.kv.block_bytes / self.kv.layers * context / self.kv.block_size
        return 4 * pairs * self.heads.heads * self.heads.head_dim, size

    def linear(self) -> None:
        head = {"head": (self.model.vocab_size, self.model.hidden_size)}
        for name, (outputs, inputs) in (self.layer_shapes | head).items():
            weight = torch.randn(outputs, inputs).bfloat16()
            size = self.ops.packed_bytes(outputs, inputs, weight.dtype)
            copies = math.ceil(STREAM_BYTES / size)
            matrices = [self.ops.pack(weight, None) for _ in range(copies)]
            for rows in (1, 16) if name == "head" else (1, 16, 128):
                x, out = self.noise(rows, inputs), self.ops.empty(rows, outputs)
                op = partial(self.ops.linear, x, out=out)
                some = matrices[: math.ceil(copies / math.ceil(rows / 32))]
                label = f"linear {name} {inputs}x{outputs}, {rows} rows"
                self.report_op(label, op, some, 2 * rows * weight.numel(), size)

    def attention(self) -> None:
        width, layers = self.heads.heads * self.heads.head_dim, list(range(self.kv.layers))
        for sequences, rows, context in (
            (16, 1, 330),
            (1, 1, 8000),
            (1, CHUNK, CHUNK),
            (1, CHUNK, 1536),
            (1, CHUNK, 8000),
        ):
            q, out = self.noise(sequences * rows, width), self.ops.empty(sequences * rows, width)
            paging = self.paging(sequences, rows, context)
            op = partial(
                self.ops.attend, q, paging, window=None, scale=self.kv.head_dim**-0.5, out=out
            )
            flops, size = self.attention_cost(rows, context)
            label = f"attention {sequences} x {rows} rows, context {context}"
            some = layers if rows * context < 1e6 else layers[:4]
            self.report_op(label, op, some, sequences * flops, sequences * size)

    def rows(self) -> None:
        m, ops = self.model, self.ops
        residual, hidden = self.noise(CHUNK, m.hidden_size), self.noise(CHUNK, m.hidden_size)
        gate_up = self.noise(CHUNK, 2 * m.layers[0].feed_forward.width)
        gated = ops.empty(CHUNK, m.layers[0].feed_forward.width)
        qkv, q = (
            self.noise(CHUNK, self.layer_shapes["qkv"][0]),
            ops.empty(CHUNK, self.heads.heads * self.heads.head_dim),
        )
        cos_sin, paging = self.noise(CHUNK, self.kv.head_dim), self.paging(1, CHUNK, CHUNK)
        norm = np.ones(m.hidden_size, np.float32)
        kernels: dict[str, Callable[[int], None]] = {
            "add_rms_norm": lambda _: ops.add_rms_norm(residual, hidden, norm, 1e-5, hidden),
            "silu_mul": lambda _: ops.silu_mul(gate_up, gated),
            "rotate_and_store": lambda layer: ops.rotate_and_store(
                qkv, cos_sin, None, None, 0, paging, layer, q
            ),
        }
        for name, op in kernels.items():
            self.report_op(f"{name}, {CHUNK} rows", op, list(range(self.kv.layers)))

    def sampler(self) -> None:
        logits, draw = 3 * self.noise(1, self.model.vocab_size), Draw(0, (1,), ())
        sampler = GivenLogits(self.model.vocab_size)

        def sample(sampling: Sampling) -> None:
            for _ in range(100):
                sampler.draw([(sampling, draw)], logits)

        for name, sampling in {
            "greedy": GREEDY,
            "default": Sampling(1),
            "top_p 0.9": Sampling(1, top_p=0.9),
            "top_k 50": Sampling(1, top_k=50),
            "5 logprobs": Sampling(1, logprobs=5),
        }.items():
            self.report(f"sampler, {name}", partial(sample, sampling), 100)

    def chunk(self, blocks: list[int], start: int, end: int, *, draws: bool) -> Chunk:
        tokens = tuple(self.random.integers(self.model.vocab_size, size=end - start).tolist())
        return Chunk(tokens, start, tuple(blocks), GREEDY, (Draw(0, tokens, ()),) * draws)

    def run_steps(self, steps: list[Step]) -> None:
        for step in steps:
            assert not any(result.error for result in self.runner.run(step))

    def steps(self) -> None:
        m = self.model
        layer = sum(math.prod(shape) for shape in self.layer_shapes.values())
        head = m.vocab_size * m.hidden_size
        weights = self.kv.layers * layer + head
        for sequences, context in ((1, 128), (8, 330), (16, 330)):
            tables = self.tables(sequences, context)
            step = Step(tuple(self.chunk(t, context - 1, context, draws=True) for t in tables))
            flops, size = (sequences * self.kv.layers * x for x in self.attention_cost(1, context))
            size += weights * self.ops.weight_bytes(torch.bfloat16)
            label = f"decode step, {sequences} sequences, context {context}"
            flops += 2 * sequences * weights
            self.report(label, partial(self.run_steps, [step] * 5), 5, flops, size)
        for length in (226, 1536):
            (table,) = self.tables(1, length)
            steps = [
                Step((self.chunk(table, at, min(at + CHUNK, length), draws=at + CHUNK >= length),))
                for at in range(0, length, CHUNK)
            ]
            # Only the last row goes through the last layer, beyond its keys and values.
            products = (self.kv.layers - 1) * layer + math.prod(self.layer_shapes["qkv"])
            flops = (
                2 * length * products
                + (self.kv.layers - 1) * self.attention_cost(length, length)[0]
            )
            label = f"prompt of {length} tokens, chunks of {CHUNK}"
            self.report(label, partial(self.run_steps, steps), 1, flops + 2 * head)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--quantization", choices=("none", "int8"), default="none")
    parser.add_argument("--exact-weights", action="store_true")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=5, help="report the best of this many")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    arguments = parser.parse_args()
    bench = Bench(arguments)
    print(f"{arguments.model}: {bench.runner.model.description}")
    fp32, int16, read = np.max([bench.limits() for _ in range(30)], axis=0) / 1e9
    print(f"Limits: {fp32:.0f} GFLOP/s in fp32, {int16:.0f} in int16, {read:.1f} GB/s read")
    print(f"{'':<44}{'ms':>10}{'GFLOP/s':>9}{'of fp32':>9}{'of int16':>9}{'GB/s':>9}{'of read':>9}")
    for section in arguments.only:
        getattr(bench, section)()


if __name__ == "__main__":
    main()
