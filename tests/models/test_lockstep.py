"""Whatever fails in the check of whole-step graphs, on any rank, the worker still starts."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace as changed
from itertools import count

import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction

from harness.gpu.rig import TINY, Rig
from harness.gpu.whole_steps import has_whole_steps
from kvrelay.kernels.triton import resident, sampling
from kvrelay.kernels.triton.graph_sampler import GraphSampler
from kvrelay.kernels.triton.sampler import TritonSampler
from kvrelay.kernels.triton.stream import Stream
from kvrelay.kernels.tuner import CachingTuner
from kvrelay.loading.loader import RankGroup, load_model
from kvrelay.models.layers import MlpLayer
from kvrelay.protocol.sampling import Sampling
from kvrelay.runner import probe
from kvrelay.runner.graphs import Graphs
from kvrelay.runner.histories import Histories
from kvrelay.runner.runner import Runner
from kvrelay.runtime.errors import StartupError
from kvrelay.scheduling.step import Step
from tests.models.driving import whole_prompt


class TwoRanks:
    """Threads that run one at a time, as the interpreter needs. Each has the whole model.

    A meeting fails unless both come to it for a vote, or both for a sum of the same shape.
    """

    def __init__(self, settings, tuning_folder):
        self.own, self._turn, self._given = threading.local(), threading.Lock(), [None, None]
        self._settings, self._barrier = settings, threading.Barrier(2, timeout=100)
        group = RankGroup(reduce=lambda term: self._meet(tuple(term.shape), 0))
        self._models = [changed(load_model(settings, group), gather=self._vote) for _ in (0, 1)]
        for rank, model in enumerate(self._models):
            model.backend.tuner = CachingTuner(tuning_folder / str(rank), "a test")

    def start(self):
        """Whether each rank has whole-step graphs, or else what it raised."""
        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(self._start, (0, 1)))

    def _start(self, rank):
        self.own.rank = rank
        with self._turn:
            try:
                return has_whole_steps(Runner(self._settings, self._models[rank]))
            except Exception as error:
                self._barrier.abort()  # As when a rank's process ends.
                return error

    def _vote(self, number):
        return self._meet("vote", number)

    def _meet(self, purpose, number):
        self._given[self.own.rank] = purpose, number
        self._turn.release()
        try:
            self._barrier.wait()
            purposes, numbers = zip(*self._given, strict=True)
            self._barrier.wait()
        finally:
            self._turn.acquire()
        if purposes[0] != purposes[1]:
            pytest.fail(f"the ranks are out of step: {purposes}")
        return list(numbers)


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """No kernel runs, every token is 0, and whole steps are faster. A capture runs its work."""

    def capture(stream, work):
        work()
        return work

    def seconds(steps, run):
        return timed(steps, run) + (0 if isinstance(run.args[0].sampler, GraphSampler) else 1000)

    timed = probe.Probe.seconds
    monkeypatch.setattr(InterpretedFunction, "run", lambda *arguments, **options: None)
    monkeypatch.setattr(sampling, "fill_in", lambda ids, drawn: ids.clamp_(min=0))
    monkeypatch.setattr(sampling, "choose", lambda *arguments: arguments[-1].zero_())
    monkeypatch.setattr(sampling, "report", lambda *arguments: arguments[-1].zero_())
    monkeypatch.setattr(Stream, "capture", capture)
    monkeypatch.setattr(probe.Probe, "seconds", seconds)
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "kv_blocks": 8}
    return Rig(True, tmp_path).settings(TINY, **sizes)


@pytest.fixture
def ranks(settings, tmp_path):
    return TwoRanks(settings, tmp_path)


def fail_once(monkeypatch, owner, name, nth, ranks=None):
    """With ranks, it is rank 1 that fails."""
    function, calls = getattr(owner, name), count(1)

    def fails_once(*arguments, **options):
        if (ranks is None or ranks.own.rank == 1) and next(calls) == nth:
            raise torch.OutOfMemoryError("out of memory")
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, fails_once)


@pytest.mark.parametrize(
    ("owner", "name", "nth"),
    [
        pytest.param(Graphs, "_replay", 1, id="in the incumbent's forward pass"),
        pytest.param(GraphSampler, "sample", 6, id="in the challenger's prompt"),
        pytest.param(CachingTuner, "choose", 1, id="in the tuner"),
    ],
)
def test_triton_worker_of_one_rank_falls_back_and_serves(
    settings, tmp_path, monkeypatch, caplog, owner, name, nth
):
    model = load_model(settings)
    model.backend.tuner = CachingTuner(tmp_path, "a test")
    fail_once(monkeypatch, owner, name, nth)
    runner = Runner(settings, model)
    assert not has_whole_steps(runner)
    assert "not whole-step graphs: out of memory" in caplog.text
    assert runner.run(Step((whole_prompt((20,), [0], sampling=Sampling(9)),)))[0].drawn


def test_triton_ranks_take_whole_steps_together(ranks):
    assert ranks.start() == [True, True]


@pytest.mark.parametrize(
    ("owner", "name", "nth"),
    [
        pytest.param(Histories, "__init__", 1, id="before any capture"),
        pytest.param(resident, "patch", 2, id="before a capture's sums"),
        pytest.param(MlpLayer, "run", 6, id="between a capture's sums"),
        pytest.param(resident, "penalize", 1, id="in the sampler's capture"),
        pytest.param(TritonSampler, "sample", 4, id="in the incumbent's step"),
        pytest.param(GraphSampler, "sample", 2, id="in the challenger's step"),
    ],
)
def test_triton_ranks_all_fall_back_if_one_fails(ranks, monkeypatch, caplog, owner, name, nth):
    fail_once(monkeypatch, owner, name, nth, ranks)
    assert ranks.start() == [False, False]
    assert "not whole-step graphs: out of memory" in caplog.text
    assert "not whole-step graphs: another rank gave them up" in caplog.text


def test_triton_rank_that_fails_in_a_timed_step_stays_in_step(ranks, monkeypatch):
    fail_once(monkeypatch, GraphSampler, "sample", 8, ranks)
    assert ranks.start() == [True, True]


def test_triton_rank_that_misses_a_replay_ends_the_worker_and_does_not_hang(ranks, monkeypatch):
    fail_once(monkeypatch, Graphs, "_replay", 2, ranks)
    with pytest.raises(StartupError, match=r"out of memory.*--kernel-tuning off"):
        raise ranks.start()[1]
