"""What the parts share: the device, models with random weights, and clients to serve."""

import json
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from harness.gpu.forks import forks
from kvrelay.kv.pool import BlockPool
from kvrelay.protocol.messages import Submit
from kvrelay.protocol.sampling import Sampling, Token
from kvrelay.runner.runner import Runner
from kvrelay.runtime.settings import EngineSettings
from kvrelay.scheduling.scheduler import Limits, Scheduler
from kvrelay.scheduling.sequence import Sequence
from kvrelay.scheduling.step import Chunk, Draw, Step

_T = TypeVar("_T")
Checks = Iterator[tuple[str, Callable[[], str | None]]]
"""A label, and a function that raises if the check fails. It may return figures to print."""
Request = tuple[tuple[int, ...], Sampling]

TIMEOUT_S = 180

LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
}
TINY = LLAMA_3_8B | {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
}


class Skipped(Exception):
    """This machine cannot run a check."""


@dataclass(frozen=True)
class Rig:
    rehearsal: bool
    folder: Path
    peer: str = ""
    """The command of a server to run beside ours."""
    figures: dict[str, float] = field(default_factory=dict)
    """What the running check has measured for the report's tables, by name."""

    @property
    def device(self) -> torch.device:
        return torch.device(self.pick("cuda:0", "cpu"))

    def pick(self, real: _T, rehearsed: _T) -> _T:
        return rehearsed if self.rehearsal else real

    def settings(self, config: dict[str, Any], **changes: Any) -> EngineSettings:
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        (folder / "config.json").write_text(json.dumps(config))
        fields = {"device": str(self.device), "backend": "triton", "load_format": "dummy"}
        return EngineSettings(model=str(folder), **(fields | changes))

    def synchronize(self) -> None:
        if not self.rehearsal:
            torch.cuda.synchronize()


@contextmanager
def spawn(body: Callable[..., None], *arguments: tuple[Any, ...]) -> Iterator[list[Connection]]:
    """A process for each tuple of arguments, which are followed by its end of a pipe."""
    context = forks()
    pipes, processes = [], []
    try:
        for each in arguments:
            ours, theirs = context.Pipe()
            process = context.Process(target=body, args=(*each, theirs))
            process.start()
            theirs.close()
            processes.append(process)
            pipes.append(ours)
        yield pipes
    finally:
        for process in processes:
            process.kill()
            process.join()


def hear(pipe: Connection) -> Any:
    assert pipe.poll(TIMEOUT_S), "a process is stuck"
    return pipe.recv()


def random_prompt(length: int, vocab_size: int, seed: int) -> tuple[int, ...]:
    return tuple(np.random.default_rng(seed).integers(0, vocab_size, length).tolist())


def decode_steps(
    runner: Runner, seqs: int, context: int, count: int, **options: Any
) -> Iterator[Step]:
    """Steps of a steady batch, planned ahead, in each of which a few streams take a new block."""
    size, vocab_size = runner.cache.layout.block_size, runner.model.card.vocab_size
    width, blocks = (context + count) // size + 2, runner.cache.num_blocks
    assert seqs * width <= blocks, f"this needs {seqs * width} KV blocks, and only {blocks} fit"
    tables = np.random.default_rng(0).permutation(blocks)[: seqs * width].reshape(seqs, -1).tolist()
    samplings = [Sampling(count, seed, **options) for seed in range(seqs)]
    prompt, answer = (random_prompt(length, vocab_size, 0) for length in (context, count))
    for step in range(count):
        generated = answer[: step + 1] if samplings[0].reads_history else ()
        draws, chunks = (Draw(0, prompt, generated, step + 1 - len(generated)),), []
        for index, (table, own) in enumerate(zip(tables, samplings, strict=True)):
            start = context + step + index % size
            held = tuple(table[: start // size + 1])
            chunks.append(Chunk((0,), start, held, own, draws, follows=index if step else None))
        yield Step(tuple(chunks))


@dataclass
class Served:
    answers: list[list[Token]] = field(default_factory=list)
    scores: dict[int, list[Token]] = field(default_factory=dict)
    """For each request, those of its prompt if it asked for them."""
    steps: list[Step] = field(default_factory=list)
    """Kept only if asked for."""
    loads: list[tuple[int, int, int]] = field(default_factory=list)
    """For each step: its rows, the positions that they read, and its drawn tokens."""
    gaps_s: list[float] = field(default_factory=list)


def serve(
    runner: Runner,
    settings: EngineSettings,
    requests: Iterable[Request],
    clients: int,
    keep_steps: bool = False,
) -> Served:
    """Both roles on one runner: the real scheduler, two steps in flight, and no network."""
    budget = min(settings.max_num_batched_tokens, runner.model.step_tokens)
    limits = Limits(
        settings.max_num_seqs, budget, budget, runner.model.decoder.spec.long_rope_after
    )
    footprint = runner.cache.layout.footprint(budget)
    scheduler = Scheduler(BlockPool(runner.cache.num_blocks), footprint, limits)
    served, waiting, flights = Served(), deque(requests), deque()
    last_s: dict[int, float] = {}
    while waiting or scheduler.waiting or scheduler.running or flights:
        while waiting and len(scheduler.waiting) + len(scheduler.running) < clients:
            prompt, sampling = waiting.popleft()
            submit = Submit(len(served.answers), prompt, (), (0,), sampling, None, None)
            scheduler.add(Sequence(submit, (0,)))
            served.answers.append([])
        while step := scheduler.schedule()[0]:
            flights.append(runner.launch(step))
            served.steps += [step] * keep_steps
        work = scheduler.work
        before = (work.computed_tokens, work.context_tokens)
        finished, now_s = scheduler.complete(flights.popleft()()), time.perf_counter()
        drawn = 0
        for sequence, result in finished:
            assert result.error is None, result.error
            for token in result.drawn:
                room = sequence.submit.room
                served.answers[room].append(token)
                served.scores[room] = sequence.scores
                if sequence.prompt_done:
                    served.gaps_s.append(now_s - last_s[room])
                last_s[room], sequence.prompt_done, drawn = now_s, True, drawn + 1
                if sequence.delta(0, token).finish:
                    scheduler.remove(sequence)
                else:
                    sequence.append(token.id)
        rows, context = work.computed_tokens - before[0], work.context_tokens - before[1]
        served.loads.append((rows, context, drawn))
    return served
