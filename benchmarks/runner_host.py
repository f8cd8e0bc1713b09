"""Time the runner's own work in a decode step, with the model and the sampling left out.

python -m benchmarks.runner_host [--seqs 256] [--context 328] [--penalties]

It needs no GPU. On the Triton path it covers the arrays, their staging and the results, and leaves
out what CUDA takes to accept a launch. So it also counts a step's launches and uploaded bytes.
"""

import argparse
import gc
import os
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

os.environ["TRITON_INTERPRET"] = "1"

from triton.runtime.interpreter import InterpretedFunction

from harness.gpu.rig import TINY, Rig, decode_steps
from harness.gpu.whole_steps import start
from kvrelay.kernels.host_sampler import HostSampler
from kvrelay.kernels.triton import sampling, stream
from kvrelay.models.decoder import Decoder
from kvrelay.runner.runner import Runner

STEPS = 200
PATHS = "native", "triton, forward graphs", "triton, whole-step graphs"


@contextmanager
def no_device() -> Iterator[Counter[str]]:
    """Kernels and graphs are counted, and do nothing but leave valid tokens."""
    counts: Counter[str] = Counter()
    write = stream.Stream.write

    def nothing(*arguments: object, **options: object) -> None:
        pass

    def launch(*arguments: object, **options: object) -> None:
        counts["kernels and graphs"] += 1

    def upload(self: stream.Stream, arrays: stream.Arrays, buffer: Any) -> None:
        counts["uploads"] += 1
        counts["bytes"] += stream.offsets(arrays)[-1]
        write(self, arrays, buffer)

    with (
        patch.multiple(Decoder, forward=nothing, compute=lambda own, _: own.states(1), head=launch),
        patch.object(InterpretedFunction, "run", launch),
        patch.multiple(stream.Stream, write=upload, capture=lambda self, work: launch),
        patch.multiple(
            sampling,
            fill_in=lambda ids, drawn: launch(ids.zero_()),
            choose=lambda logits, adjusted, rules, tokens: launch(tokens.fill_(1)),
        ),
        patch.object(
            HostSampler, "sample", lambda self, _, __, picks, ___: self.hold(0 * picks.rows)
        ),
    ):
        yield counts


def measure(rig: Rig, path: str, seqs: int, context: int, penalties: bool) -> str:
    width = (context + STEPS) // 16 + 2
    config = TINY | {"max_position_embeddings": 16 * width}
    sizes = {"max_num_seqs": seqs, "max_num_batched_tokens": seqs, "kv_blocks": seqs * width}
    settings = rig.settings(config, backend=path.partition(",")[0], **sizes)
    options = {"repetition_penalty": 1.1, "frequency_penalty": 0.1} if penalties else {}
    with no_device() as counts:
        runner = Runner(settings) if path == "native" else start(settings, whole="whole" in path)
        steps, times_s = decode_steps(runner, seqs, context, STEPS, **options), []
        runner.run(next(steps))
        counts.clear()
        for step in steps:
            started_s = time.thread_time()
            results = runner.run(step)
            times_s.append(time.thread_time() - started_s)
            assert all(result.drawn for result in results)
    means = [f"{count / len(times_s):,.0f} {name}" for name, count in sorted(counts.items())]
    return ", ".join([f"{1e3 * statistics.median(times_s):.3f} ms of CPU time a step", *means])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seqs", type=int, default=256)
    parser.add_argument("--context", type=int, default=328)
    parser.add_argument(
        "--penalties",
        action="store_true",
        help="give every stream some. With forward graphs, the device's work on them is timed too",
    )
    arguments = parser.parse_args()
    gc.freeze()  # As a worker does.
    gc.set_threshold(50_000)
    with tempfile.TemporaryDirectory() as folder:
        for path in PATHS:
            print(f"{path}: {measure(Rig(True, Path(folder)), path, **vars(arguments))}")
    gc.unfreeze()  # Or Triton reports its own objects as leaked.


if __name__ == "__main__":
    main()
