"""A worker's choice of kernels. Results come from the interpreter, and times from the test."""

import pytest
import torch

from kvrelay.kernels.search import Candidate
from kvrelay.kernels.triton import (
    TritonBackend,
    attention_tuning,
    matmul,
    product_tuning,
    span_attention,
    trials,
)
from kvrelay.kernels.triton.attention import Kernels
from kvrelay.kernels.triton.attention_tuning import Loads, Model, Probe
from kvrelay.kernels.triton.span_attention import Tile
from kvrelay.kernels.tuner import CachingTuner
from kvrelay.kv.layout import KvLayout
from kvrelay.runtime.errors import StartupError
from tests.support.tiers import exhaustive

CPU, FP32 = torch.device("cpu"), torch.float32
MODEL = Model(KvLayout(FP32, 2, 1, range(1), 16, 16), FP32, 2, (None,), None)
LOADS = Loads(((60, 6),), ((0, 40),), ((20, 1),), ((20, 1),) * 17, pool_bytes=10_000)
DEFINING, SHORT = Tile(64, 4, 3), Tile(16, 4, 3)


class Worker(CachingTuner):
    """On its card the favourites are the fastest, in order, and all others are equal."""

    def __init__(self, folder, *favourites, spans_s=0.1):
        super().__init__(folder, "card")
        self.times = {str(each): 0.5 + index / 10 for index, each in enumerate(favourites)}
        self.times["fixed spans"] = spans_s

    def choose(self, subject, incumbent, challengers, agree, **options):
        incumbent, *challengers = (
            Candidate(each.name, each.result, lambda name=each.name: self.times.get(name, 1))
            for each in (incumbent, *challengers)
        )
        return super().choose(subject, incumbent, challengers, agree, **options)

    def tune(self, fixed_order, loads=LOADS):
        return attention_tuning.tune(self, Probe(MODEL, CPU, loads), fixed_order, hopper=False)


def spoil(monkeypatch, change, tile=None):
    """Plant a fault in one tile of the span kernel, or in all."""
    attend = span_attention.attend

    def faulty(*arguments, **options):
        attend(*arguments, **options)
        if tile in (None, arguments[7]):
            change(arguments[5], options["prompts"])

    monkeypatch.setattr(span_attention, "attend", faulty)


def inflate(out, prompts):
    out *= 1.01


def nudge(out, prompts):
    if not prompts:
        out[0, 0] = out[0, 0].nextafter(out[0, 0] + 1)


@pytest.mark.exhaustive
def test_triton_deterministic_workers_that_choose_differently_have_the_same_bits(tmp_path):
    one, other = Worker(tmp_path / "a").tune(True), Worker(tmp_path / "b", SHORT).tune(True)
    assert one == Kernels(True, 2, DEFINING, DEFINING, DEFINING)
    assert other == Kernels(True, 2, DEFINING, SHORT, SHORT)
    probe = Probe(MODEL, CPU, LOADS._replace(compared=((490, 33),)))
    assert torch.equal(probe.result(one, None), probe.result(other, 16))


def test_triton_probe_has_decoding_contexts_that_are_split_and_others_that_are_not(monkeypatch):
    plans = []
    monkeypatch.setattr(span_attention, "attend", lambda q, plan, *_, **__: plans.append(plan))
    probe = Probe(MODEL, CPU, Loads(pool_bytes=10_000))
    probe.stream.processors = 132
    probe.result(Kernels(True, 2, DEFINING, DEFINING, DEFINING), 16)
    *_, ends, partials = torch.vstack([plan.singles for plan in plans]).T
    assert set((partials[ends > 16_384] < 0).tolist()) == {False, True}


@pytest.mark.parametrize("fixed_order", [False, exhaustive(True)])
def test_triton_tile_that_differs_by_one_bit_is_dropped(tmp_path, monkeypatch, fixed_order):
    spoil(monkeypatch, nudge, SHORT)
    kernels = Worker(tmp_path, SHORT, Tile(16, 4, 5)).tune(fixed_order)
    assert kernels.few == kernels.many == Tile(16, 4, 5)
    assert kernels.prompts == (DEFINING if fixed_order else None)  # No challenger was faster.


@pytest.mark.parametrize(
    ("fault", "fixed_order"),
    [(nudge, True), exhaustive(inflate, True), exhaustive(inflate, False)],
)
def test_triton_first_kernel_stays_if_the_span_kernel_is_wrong(
    tmp_path, monkeypatch, fault, fixed_order
):
    spoil(monkeypatch, fault)
    prompt = LOADS._replace(compared=((0, 33),))
    assert Worker(tmp_path, DEFINING, SHORT).tune(fixed_order, prompt) == Kernels(fixed_order, 2)


def test_triton_deterministic_worker_does_not_start_rather_than_let_an_accident_choose_its_bits(
    tmp_path, monkeypatch
):
    with pytest.raises(StartupError, match=r"no faster.*--kernel-tuning off"):
        Worker(tmp_path, spans_s=2).tune(True)

    def full_disk(*_):
        raise OSError("No space left on device")

    spoil(monkeypatch, full_disk)
    with pytest.raises(StartupError, match=r"OSError.*--kernel-tuning off"):
        Worker(tmp_path).tune(True)


def test_triton_one_disturbed_time_does_not_stop_a_deterministic_worker(tmp_path, monkeypatch):
    class Disturbed(Worker):
        def choose(self, *arguments, **options):
            winner = super().choose(*arguments, **options)
            self.times["fixed spans"] = 0.1
            return winner

    monkeypatch.setattr(Probe, "result", lambda *_: torch.ones(1, 1))
    assert Disturbed(tmp_path, spans_s=2).tune(True).prompts == DEFINING


def test_triton_product_takes_the_tile_that_won_for_its_batch(tmp_path, monkeypatch):
    wrong, right = matmul.Tile(16, 32, 4, 8), matmul.Tile(16, 128, 4, 4)
    linear, used = matmul.linear, []

    def faulty(x, weight, bias, out, tile):
        linear(x, weight, bias, out, tile)
        used.append(tile)
        if tile == wrong:
            nudge(out, prompts=False)

    monkeypatch.setattr(matmul, "linear", faulty)
    monkeypatch.setattr(trials, "_LEAST_COMPARED_ROWS", 3)
    ops = TritonBackend(CPU, FP32, True)
    matrix = ops.pack(trials.noise((8, 8), FP32, CPU), None)
    ops.product_tiles = product_tuning.tune(Worker(tmp_path, wrong, right), [matrix], FP32, False)
    for rows in (1, 16, 65):
        ops.linear(ops.empty(rows, 8), matrix, ops.empty(rows, 8))
    assert used[-3:] == [right, right, matmul.FIRST_TILE]


@pytest.mark.parametrize("outputs", [1, 8])
def test_triton_tile_that_sums_in_another_order_is_found_out_on_a_narrow_matrix(
    tmp_path, monkeypatch, outputs
):
    """A router has so few outputs that bf16 would hide the difference in a small batch."""
    other = matmul.Tile(16, 32, 4, 8)

    def linear(x, weight, bias, out, tile):
        steps = list(zip(x.split(16, 1), weight.split(16, 1), strict=True))
        steps = reversed(steps) if tile == other else steps
        out[:] = sum((a.double() @ b.double().T).float() for a, b in steps)

    monkeypatch.setattr(matmul, "linear", linear)
    monkeypatch.setattr(trials, "PROBE_BYTES", 8 << 20)
    monkeypatch.setattr(product_tuning, "BATCHES", (16,))
    ops = TritonBackend(CPU, torch.bfloat16, True)
    matrix = ops.pack(trials.noise((outputs, 128), ops.dtype, CPU), None)
    tiles = product_tuning.tune(Worker(tmp_path, other), [matrix], ops.dtype, False)
    assert [*tiles.values()] == [(matmul.FIRST_TILE,)]


@pytest.mark.exhaustive
@pytest.mark.parametrize("deterministic", [False, True])
def test_triton_whole_search_runs_on_the_clock_and_is_remembered(
    tmp_path, monkeypatch, deterministic
):
    """Whoever wins, since the interpreter's times mean nothing."""

    class Timed(CachingTuner):
        def choose(self, subject, incumbent, challengers, agree, required=False):
            for each in (incumbent, challengers[-1]):
                assert each.seconds() > 0
            winner = super().choose(subject, incumbent, challengers[:1], agree)
            return challengers[0].name if required else winner

    monkeypatch.setattr(trials, "_REPLAYS", 1)
    monkeypatch.setattr(product_tuning, "BATCHES", (16, 64))
    ops = TritonBackend(CPU, FP32, deterministic)
    parts = [ops.pack(trials.noise((outputs, 8), FP32, CPU), None) for outputs in (8, 5)]
    choices = []
    for budget_s in (1e9, 0):
        ops.tuner = Timed(tmp_path, "card", budget_s)
        loads = LOADS._replace(many=LOADS.few, pool_bytes=4096)
        ops.tune(Probe(MODEL, CPU, loads), [ops.join(parts[0], parts[1:])])
        choices.append((ops.attention_kernels, ops.product_tiles))
    assert choices[0] == choices[1]
    assert len(ops.product_tiles) == 2 * deterministic
