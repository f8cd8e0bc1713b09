"""Whole-step graphs, replayed from recordings: their answers, and the check that admits them."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from harness.checkpoints import write_tiny_checkpoint
from harness.gpu.recording import NotCapturable, Recording, recorded_graphs
from harness.gpu.rig import TINY, Rig
from harness.gpu.whole_steps import check_layers, check_served, has_whole_steps, start
from kvrelay.kernels.sampling import LIMIT, Edits
from kvrelay.kernels.triton import resident, sampling
from kvrelay.kernels.triton.graph_sampler import GraphSampler
from kvrelay.kernels.triton.sampler import edit
from kvrelay.kernels.triton.stream import Stream
from kvrelay.kernels.tuner import CachingTuner
from kvrelay.loading.loader import load_model
from kvrelay.protocol.sampling import Sampling
from kvrelay.runner import probe
from kvrelay.runner.arrays import indices
from kvrelay.runner.runner import Runner
from kvrelay.runtime.settings import EngineSettings
from kvrelay.scheduling.step import Chunk, Draw, Step
from tests.models.driving import check_drafts, follower, whole_prompt
from tests.support.families import VARIANTS

CPU = torch.device("cpu")
ONE_HEAD = {"num_attention_heads": 2, "num_key_value_heads": 1}
PENALIZED = Sampling(9, 2, logprobs=0, repetition_penalty=3, frequency_penalty=-9)
exhaustive = pytest.mark.exhaustive


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("llama"), num_hidden_layers=1, **ONE_HEAD)


@pytest.fixture
def recordings():
    with recorded_graphs() as made:
        yield made


def configure(checkpoint, **changes):
    fields = {"backend": "triton", "dtype": "float32", "deterministic": True, "kv_blocks": 12}
    fields |= {"max_num_seqs": 2, "max_num_batched_tokens": 24}
    return EngineSettings(model=str(checkpoint), threads=1, **(fields | changes))


def test_triton_recording_bakes_in_what_a_graph_does_and_refuses_what_it_refuses():
    ids, drawn, factor = torch.tensor([-1, 5], dtype=torch.int32), torch.tensor([3]).int(), [2]
    out = torch.zeros(2, dtype=torch.int32)
    replay = Recording(lambda: sampling.fill_in(ids, drawn) or out.copy_(ids * factor[0]))
    drawn, factor[0] = drawn.add_(1) + 10, 100  # Only what is written in place is seen.
    replay()
    assert out.tolist() == [8, 10]
    for work in (
        lambda: int(ids[0]),
        lambda: bool(ids.any()),
        lambda: ids[ids > 0],
        ids.tolist,
        ids.nonzero,
        lambda: Stream(CPU).send([indices([1])]),
    ):
        with pytest.raises(NotCapturable):
            Recording(work)


def test_triton_resident_penalties_have_the_bits_of_uploaded_ones():
    rng, vocab_size = np.random.default_rng(0), 300
    cases = [(1.3, 0.1, 0.7), (1, -0.3, 0), (LIMIT, 0, 0), (1 / LIMIT, -1e300, 2), None]
    logits = torch.tensor(rng.standard_normal((len(cases), vocab_size)), dtype=torch.float32)
    histories = rng.integers(0, vocab_size, 1600, np.int32)
    terms, edits = torch.zeros(len(cases), 6, dtype=torch.float64), {}
    for row, (repetition, frequency, presence) in enumerate(cases[:-1]):
        answer, end = 100 * row + 50, 1500 if row == 0 else 100 * row + 99
        start = answer - 40 * (repetition != 1)
        terms[row] = torch.tensor((start, answer, end, *cases[row]), dtype=torch.float64)
        repeated = histories[start:end] if repetition != 1 else None
        counted = histories[answer:end] if frequency or presence else None
        edits[row] = Edits(repeated, repetition, counted, frequency, presence)
    expected, tallies = logits.clone(), torch.zeros_like(logits, dtype=torch.int32)
    edit(expected, edits, Stream(CPU), torch.zeros(1, dtype=torch.int32))
    resident.penalize(logits, terms, torch.from_numpy(histories), tallies)
    assert torch.equal(logits, expected)
    assert not tallies.any()


@exhaustive
def test_triton_whole_steps_serve_the_same_bits_through_preemptions(tmp_path):
    check_served(Rig(True, tmp_path))


@exhaustive
def test_triton_gpu_check_compares_whole_steps_for_other_layers(tmp_path):
    check_layers(Rig(True, tmp_path), TINY | {"model_type": "mistral", "sliding_window": 5})


def test_triton_drafts_replay_graphs_and_launch_nothing_else(checkpoint, recordings, monkeypatch):
    runner, plain = start(configure(checkpoint), whole=True), Sampling(9, 1)
    chunks = [whole_prompt((20 + at,), [at], sampling=plain) for at in (1, 2)]
    first = runner.run(Step(tuple(chunks)))[0].drawn[0].id
    second = runner.run(Step((follower(chunks[0], None, first),)))[0].drawn[0].id
    before = sum(each.replays for each in recordings)
    monkeypatch.setattr(runner.model.decoder, "compute", None)
    monkeypatch.setattr(sampling, "choose", None)
    drafted, _ = runner.run(Step((replace(chunks[0], drafts=(first, second ^ 1)), chunks[1])))
    assert [token.id for token in drafted.drawn] == [first, second]
    assert sum(each.replays for each in recordings) == before + 2


@exhaustive
@pytest.mark.parametrize("options", [{}, {"grammar": "start: /(a[0-9])+/"}])
def test_triton_whole_steps_advance_by_the_right_drafts(checkpoint, recordings, options):
    runner = start(configure(checkpoint), whole=True)
    check_drafts(runner, replace(PENALIZED, **options), lengths=(0, 3))


@exhaustive
def test_triton_more_picks_than_logits_and_rows_that_are_not_wanted(
    checkpoint, recordings, monkeypatch
):
    monkeypatch.setattr("kvrelay.kernels.triton.backend.LEAST_DEVICE_PICKS", 1)
    draws = tuple(Draw(choice, (5,), (6, 7 + choice)) for choice in range(5))
    step = Step((Chunk((6, 7), 0, (0,), PENALIZED, draws), whole_prompt((9,), [1], drafts=(3,))))
    expected, found = (start(configure(checkpoint), whole=each).run(step) for each in (False, True))
    assert found == expected
    assert len(found[0].drawn) == 5


@exhaustive
@pytest.mark.parametrize("victim", ["send", "write", "receive"])
def test_triton_step_that_runs_out_of_memory_leaves_tables_and_histories_right(
    checkpoint, recordings, monkeypatch, victim
):
    """It fails before its histories are sent, before its tables are, or after all its graphs."""
    runner = start(configure(checkpoint, block_size=1), whole=True)

    def steps(blocks):
        own = [replace(PENALIZED, seed=seed) for seed in (1, 2)]
        firsts = [whole_prompt((20 + at,), blocks[at : at + 1], sampling=own[at]) for at in (0, 1)]
        seconds = [replace(follower(firsts[at], at), blocks=blocks[at::2]) for at in (1, 0)]
        return Step(tuple(firsts)), Step(tuple(seconds))

    expected = [runner.run(step) for step in steps((0, 1, 2, 3))]
    runner.cache.tensor.zero_()
    first, second = steps((4, 5, 6, 7))
    waits, method = [runner.launch(first)], getattr(Stream, victim)

    def fails_once(*arguments):
        monkeypatch.setattr(Stream, victim, method)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Stream, victim, fails_once)
    waits.append(runner.launch(second))
    assert getattr(Stream, victim) is method
    assert [wait() for wait in waits] == expected


@exhaustive
@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("gemma3", {}),
        ("qwen3.5 one head, last layer recurrent", {}),
        ("qwen3_moe", {}),
        ("llama", {"quantization": "fp8", "kv_cache_dtype": "fp8", "fp8_activations": "on"}),
    ],
)
def test_triton_whole_steps_have_the_same_bits_with_any_layer(
    tmp_path, recordings, variant, changes
):
    family, config = VARIANTS[variant]
    settings = configure(write_tiny_checkpoint(tmp_path, family, **config), kv_blocks=40, **changes)
    runners = [start(settings, whole=whole) for whole in (False, True)]
    assert probe.same_bits(*(probe.Probe(each.model, 1).answers(each.run) for each in runners))


def is_whole(run):
    return isinstance(run.args[0].sampler, GraphSampler)


def checked_start(checkpoint, tmp_path, monkeypatch, whole_s=1.0, **changes):
    """As on a GPU, but for the clock: the forward graphs take two seconds."""
    settings = configure(checkpoint, max_num_seqs=1, max_num_batched_tokens=4, **changes)
    model = load_model(settings)
    model.backend.tuner = CachingTuner(tmp_path, "a test")

    monkeypatch.setattr(probe.Probe, "seconds", lambda _, run: whole_s if is_whole(run) else 2.0)
    return Runner(settings, model)


@exhaustive  # gpu-check's rehearsal compares them too, and the tests of ranks choose between them.
@pytest.mark.parametrize("whole_s", [1.0, 2.0])
def test_triton_whole_steps_take_over_if_they_agree_and_are_faster(
    checkpoint, tmp_path, recordings, monkeypatch, whole_s
):
    runner = checked_start(checkpoint, tmp_path, monkeypatch, whole_s)
    assert has_whole_steps(runner) == (whole_s < 2)
    assert not runner.cache.tensor.any()


@pytest.mark.parametrize("deterministic", [False, pytest.param(True, marks=exhaustive)])
@pytest.mark.parametrize(
    ("kernel", "bug"),
    [
        ("patch", lambda patch: lambda array, patches: patch(array, patches * 0)),
        pytest.param("penalize", lambda _: lambda *arguments: None, marks=exhaustive),
    ],
)
def test_triton_whole_steps_that_disagree_are_dropped(
    checkpoint, tmp_path, recordings, monkeypatch, caplog, kernel, bug, deterministic
):
    monkeypatch.setattr(resident, kernel, bug(getattr(resident, kernel)))
    runner = checked_start(checkpoint, tmp_path, monkeypatch, deterministic=deterministic)
    assert not has_whole_steps(runner)
    assert "did not both agree and prove faster" in caplog.text


def test_triton_capture_that_fails_falls_back_and_says_so(
    checkpoint, recordings, monkeypatch, caplog
):
    monkeypatch.setattr(resident, "penalize", lambda adjusted, terms, *rest: terms.sum().item())
    runner = Runner(configure(checkpoint))
    assert not has_whole_steps(runner)
    assert "not whole-step graphs: aten._local_scalar_dense.default waits" in caplog.text
    assert runner.run(Step((whole_prompt((20,), [0], sampling=PENALIZED),)))[0].drawn
