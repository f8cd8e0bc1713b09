"""Time a decode worker's own work in a step: planning it, accounting for it and reporting it.

python -m benchmarks.core_host [--seqs 256] [--prompt-tokens 226] [--answer-tokens 204]

With the runner's part (runner_host.py), this is all that the host does apart from the model.
"""

import argparse
import gc
import statistics
import time
from collections import deque

from kvrelay.decode.role import DecodeRole
from kvrelay.protocol.actions import Send
from kvrelay.protocol.codec import encode
from kvrelay.protocol.messages import Peer, Submit, WorkerInfo
from kvrelay.protocol.sampling import Sampling, Token
from kvrelay.scheduling.scheduler import Limits
from kvrelay.scheduling.step import ChunkResult
from kvrelay.worker.core import WorkerConfig, WorkerCore
from kvrelay.worker.observer import Observer

BLOCK_SIZE = 16


def step_times_s(seqs: int, prompt_tokens: int, answer_tokens: int) -> list[float]:
    own, context = Peer("decode", "tcp://decode"), prompt_tokens + answer_tokens
    blocks = seqs * (context // BLOCK_SIZE + 2)
    info = WorkerInfo(own, "decode", 0, "", "", 128256, context, BLOCK_SIZE, 1, blocks)
    limits = Limits(seqs, seqs * prompt_tokens, seqs * prompt_tokens)
    core, observer = (
        WorkerCore(info, b"", WorkerConfig(limits, seqs, 1, 1), DecodeRole),
        Observer(info),
    )
    for room in range(seqs):
        prompt = tuple(range(room, room + prompt_tokens))
        submit = Submit(room, prompt, (), (0,), Sampling(answer_tokens), None, own)
        observer.see(submit)
        core.on_message(Peer("frontend"), submit, 0.0)

    in_flight: deque[list[ChunkResult]] = deque()
    times_s = []
    while core.open_rooms:
        started_s, steps = time.thread_time(), []
        if in_flight:
            core.finish_step(in_flight.popleft(), 0.0)
        while step := core.next_step(0.0):
            steps.append(step)
        for action in core.take_actions():
            observer.see(action)
            if isinstance(action, Send):
                encode(own, action.to.id, action.message)
        times_s.append(time.thread_time() - started_s)
        for step in steps:
            in_flight.append([ChunkResult((Token(1000 + i),)) for i in range(len(step.chunks))])
    return times_s[2:-1]  # Without the prompts and the end.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seqs", type=int, default=256)
    parser.add_argument("--prompt-tokens", type=int, default=226)
    parser.add_argument("--answer-tokens", type=int, default=204)
    gc.freeze()  # As a worker does.
    gc.set_threshold(50_000)
    mean_s = statistics.mean(step_times_s(**vars(parser.parse_args())))
    print(f"core: {1e3 * mean_s:.3f} ms of CPU time a step")


if __name__ == "__main__":
    main()
