"""Time the runner's own work in a decode step, with the model and the sampling left out.

python -m benchmarks.runner_host [--seqs 256] [--context 328]

It needs no GPU. On the Triton path it covers the arrays, their staging and the results, and leaves
out what CUDA takes to accept a launch.
"""

import argparse
import gc
import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

os.environ["TRITON_INTERPRET"] = "1"

from harness.gpu.rig import TINY, Rig
from kvrelay.kernels.host_sampler import HostSampler
from kvrelay.kernels.triton import sampling
from kvrelay.models.decoder import Decoder
from kvrelay.protocol.sampling import Sampling
from kvrelay.runner.runner import Runner
from kvrelay.scheduling.step import Chunk, Draw, Step

STEPS = 200


def median_step_s(rig: Rig, backend: str, seqs: int, context: int) -> float:
    """Each sequence follows its chunk of the step before, and takes a new block now and then."""
    width = (context + STEPS) // 16 + 2
    config = TINY | {"max_position_embeddings": 16 * width}
    sizes = {"max_num_seqs": seqs, "max_num_batched_tokens": seqs, "kv_blocks": seqs * width}
    runner = Runner(rig.settings(config, backend=backend, **sizes))
    samplings, times_s = [Sampling(STEPS, seed) for seed in range(seqs)], []
    pool = list(range(runner.cache.num_blocks))
    for step in range(STEPS):
        chunks = []
        for index, own in enumerate(samplings):
            start = context + step + index % 16
            blocks = tuple(pool[index * width : index * width + start // 16 + 1])
            draws = (Draw(0, (), (), step),)
            chunks.append(Chunk((0,), start, blocks, own, draws, (), index if step else None))
        started_s = time.thread_time()
        results = runner.run(Step(tuple(chunks)))
        times_s.append(time.thread_time() - started_s)
        assert all(result.drawn for result in results)
    return statistics.median(times_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seqs", type=int, default=256)
    parser.add_argument("--context", type=int, default=328)
    arguments = parser.parse_args()
    gc.freeze()  # As a worker does.
    gc.set_threshold(50_000)

    def nothing(*arguments: object, **options: object) -> None:
        pass

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.multiple(
            Decoder,
            forward=nothing,
            compute=lambda self, inputs: self.states(1),
            head=nothing,
        ),
        patch.multiple(
            sampling,
            fill_in=lambda ids, drawn: ids.zero_(),
            narrow=nothing,
            choose=lambda logits, adjusted, rules, tokens: tokens.fill_(1),
            report=nothing,
        ),
        patch.object(
            HostSampler, "sample", lambda self, _, __, picks, ___: self.hold(0 * picks.rows)
        ),
    ):
        for backend in ("native", "triton"):
            step_s = median_step_s(Rig(True, Path(folder)), backend, **vars(arguments))
            print(f"{backend}: {1e3 * step_s:.3f} ms of CPU time a step")


if __name__ == "__main__":
    main()
