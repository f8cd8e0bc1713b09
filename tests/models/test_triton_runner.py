"""A tiny model through the whole Triton backend: overlap, graphs' padding, and what fails how."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from msgspec.structs import replace

from harness.checkpoints import write_tiny_checkpoint
from harness.gpu.rig import serve
from harness.gpu.sampling import agree
from kvrelay.kernels.sampling import NOT_FINITE
from kvrelay.kernels.triton import attention
from kvrelay.kernels.triton.stream import Stream
from kvrelay.loading.loader import RankGroup, load_model
from kvrelay.protocol.sampling import Sampling
from kvrelay.runner.graphs import buckets
from kvrelay.runner.picks import ERRORS
from kvrelay.runner.runner import OUT_OF_MEMORY, Runner
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.settings import EngineSettings
from kvrelay.scheduling.step import Chunk, ChunkResult, Draw, Step
from tests.models.driving import check_drafts, follower, random_tokens, whole_prompt

NAN_TOKEN = 7
PLAIN = Sampling(max_tokens=9, seed=1)
REQUESTS = [
    (random_tokens(21, 1), Sampling(4, temperature=0, logprobs=2)),
    (random_tokens(3, 2), Sampling(5, 2, logprobs=0, repetition_penalty=9, frequency_penalty=-2)),
    (random_tokens(1, 3), Sampling(3, 3, logprobs=0, grammar="start: /[a-c][0-9][A-Z]/")),
]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    window = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
    folder = tmp_path_factory.mktemp("qwen3")
    return write_tiny_checkpoint(
        folder, "qwen3", nan_token=NAN_TOKEN, attention_bias=True, **heads, **window
    )


def configure(checkpoint, **changes):
    fields = {"backend": "triton", "dtype": "float32", "kv_blocks": 12, "max_num_seqs": 4}
    return EngineSettings(model=str(checkpoint), threads=1, **(fields | changes))


@pytest.fixture(scope="module")
def runner(checkpoint):
    return Runner(configure(checkpoint))


def answers(settings, clients=3):
    return serve(Runner(settings), settings, REQUESTS, clients).answers


def prompt(seed, sampling=PLAIN):
    return whole_prompt(random_tokens(2, seed), [seed], sampling=sampling)


def test_triton_generates_the_tokens_of_the_native_kernels(checkpoint):
    ours = answers(configure(checkpoint, max_num_batched_tokens=16))
    theirs = answers(configure(checkpoint, backend="native"))
    for answer, expected in zip(ours, theirs, strict=True):
        assert [token.id for token in answer] == [token.id for token in expected]
        logprobs = [token.logprob for token in expected]
        assert [token.logprob for token in answer] == pytest.approx(logprobs, abs=0.01)


@pytest.mark.exhaustive
def test_triton_deterministic_gives_the_same_bits_in_any_batch(checkpoint):
    fixed = {"deterministic": True, "dtype": "float16"}
    alone = configure(checkpoint, enforce_eager=True, max_num_batched_tokens=13, **fixed)
    assert answers(configure(checkpoint, **fixed)) == answers(alone, clients=1)


def test_triton_launch_waits_only_for_a_grammar_and_only_after_the_forward_pass(
    checkpoint, monkeypatch
):
    events, receive, attend = [], Stream.receive, attention.attend

    def watched(stream, tensors):
        wait = receive(stream, tensors)
        return lambda: events.append("wait") or wait()

    monkeypatch.setattr(Stream, "receive", watched)
    monkeypatch.setattr(
        attention, "attend", lambda *a, **k: events.append("layer") or attend(*a, **k)
    )
    runner = Runner(configure(checkpoint))
    for (_, sampling), expected in zip(REQUESTS[1:], ([], ["wait"]), strict=True):
        first = prompt(1, sampling)
        events.clear()
        waits = [runner.launch(Step((chunk,))) for chunk in (first, follower(first, 0))]
        assert events == ["layer"] * 4 + expected

        # The second step has not disturbed the results of the first.
        with ThreadPoolExecutor(1) as thread:
            (one,), (two,) = thread.map(lambda wait: wait(), waits)
        known = follower(first, None, one.drawn[0].id)
        assert [one, two] == runner.run(Step((first,))) + runner.run(Step((known,)))


@pytest.mark.parametrize("tuning", ["off", pytest.param("auto", marks=pytest.mark.exhaustive)])
def test_triton_graph_padding_writes_nowhere_and_no_earlier_batch_shows(
    checkpoint, monkeypatch, tuning
):
    """With tuning off these are graphs of the forward pass, and otherwise whole-step graphs."""
    eager, replays = Runner(configure(checkpoint, enforce_eager=True)), []

    def capture(stream, work):
        work()  # As on a GPU, where this runs on the pool that is about to be served from.
        return lambda: replays.append(work())

    monkeypatch.setattr(Stream, "capture", capture)
    graphs = Runner(configure(checkpoint, kernel_tuning=tuning, max_num_batched_tokens=8))
    assert not graphs.cache.tensor.any()
    eager.cache.tensor.copy_(
        graphs.cache.tensor.normal_(generator=torch.Generator().manual_seed(0))
    )

    sampling = replace(PLAIN, logprobs=0)
    rows = [
        Chunk((20 + start,), start, blocks, sampling, (Draw(0, (), ()),))
        for start, blocks in ((40, (3, 9, 1)), (0, (2,)), (17, (5, 4)), (3, (6,)), (5, (7,)))
    ]
    # Each batch takes tokens of its own, so that a row left from the one before would show.
    for shift, batch in enumerate((rows[:4], rows[1:4], rows[:1], rows)):
        step = Step(tuple(replace(chunk, tokens=(chunk.tokens[0] + shift,)) for chunk in batch))
        for runner in (graphs, eager):
            runner.cache.tensor[1, :, :, 1, 8] = shift
        for ours, theirs in zip(graphs.run(step), eager.run(step), strict=True):
            assert agree(ours.drawn[0], theirs.drawn[0])
        torch.testing.assert_close(graphs.cache.tensor, eager.cache.tensor, rtol=0, atol=1e-4)
    assert [len(states) for states in replays if states is not None] == [4, 4, 1]


def test_triton_buckets_end_at_the_largest_batch():
    assert buckets(0) == []
    assert buckets(20) == [1, 2, 4, 8, 16, 20]
    assert buckets(512)[-3:] == [448, 480, 512]


def test_triton_failures_stay_with_their_requests(runner):
    good = prompt(1)
    chunks = [
        replace(prompt(2), tokens=(10, NAN_TOKEN)),
        replace(prompt(3), tokens=(10**6,)),
        replace(prompt(4), blocks=(runner.cache.num_blocks,)),
        replace(prompt(5), scored=(10**6,)),
        prompt(6, replace(PLAIN, logit_bias=((10**6, 1.0),))),
        prompt(7, replace(PLAIN, grammar="start: oops")),
        good,
    ]
    first = runner.launch(Step(tuple(chunks)))
    second = runner.launch(
        Step((follower(chunks[0], 0), follower(prompt(3), 1), follower(good, 6)))
    )
    *failed, served = first()
    causes = [ERRORS[NOT_FINITE], "vocabulary", "pool", "vocabulary", "vocabulary", "grammar"]
    assert all(cause in result.error for cause, result in zip(causes, failed, strict=True))
    assert [served] == runner.run(Step((good,)))
    assert second()[2:] == runner.run(Step((follower(good, None, served.drawn[0].id),)))


def test_triton_step_may_only_copy_or_only_fill_the_cache(runner):
    whole = whole_prompt(random_tokens(5), [1], sampling=PLAIN)
    assert runner.run(Step((replace(whole, tokens=whole.tokens[:4], draws=()),))) == [ChunkResult()]
    assert runner.run(Step((), copies=((1, 8),))) == []
    rest = replace(whole, tokens=whole.tokens[4:], start=4, blocks=(8,))
    assert runner.run(Step((rest,))) == runner.run(Step((whole,)))


def breaking(monkeypatch, error):
    def attend(*arguments, **options):
        raise error

    monkeypatch.setattr(attention, "attend", attend)


def test_triton_out_of_memory_gives_up_the_steps_requests_and_the_next_step_runs(
    runner, monkeypatch
):
    expected = runner.run(Step((prompt(3),)))
    with monkeypatch.context() as patch:
        breaking(patch, torch.OutOfMemoryError("CUDA out of memory"))
        failed = runner.launch(Step((prompt(1), prompt(2))))
    after = runner.launch(Step((follower(prompt(2), 1), prompt(3))))
    assert failed() == [ChunkResult(error=OUT_OF_MEMORY, retry=True)] * 2
    assert after()[1:] == expected


def test_triton_step_that_is_too_large_for_memory_runs_in_parts(runner, monkeypatch):
    chunks, attend = (prompt(1), prompt(2)), attention.attend
    first = runner.run(Step(chunks))
    second = runner.run(Step((follower(chunks[1], 1),)))

    def attend_to_few(q, *arguments, **options):
        if len(q) > 2:
            raise torch.OutOfMemoryError
        attend(q, *arguments, **options)

    monkeypatch.setattr(attention, "attend", attend_to_few)
    waits = [runner.launch(Step(step)) for step in (chunks, (follower(chunks[1], 1),))]
    assert [wait() for wait in waits] == [first, second]


def test_triton_advances_by_the_drafts_that_are_right(runner):
    check_drafts(runner, REQUESTS[1][1], lengths=(2,))


def test_triton_fault_of_the_device_or_of_one_rank_ends_the_worker(checkpoint, runner, monkeypatch):
    settings, sums = configure(checkpoint), []
    rank = Runner(settings, load_model(settings, RankGroup(reduce=lambda x: sums.append(len(x)))))
    assert sums == [2, 2, 1, 1, 1, 1, 1, 1]  # The warm-up: two in each layer of its two steps.
    for victim, error in (
        (runner, RuntimeError("illegal access")),
        (rank, torch.OutOfMemoryError()),
    ):
        breaking(monkeypatch, error)
        with pytest.raises(type(error)):
            victim.launch(Step((prompt(1),)))


@pytest.mark.parametrize("enforce_eager", [False, True])
def test_triton_out_of_memory_at_start_up_is_one_line(checkpoint, monkeypatch, enforce_eager):
    breaking(monkeypatch, torch.OutOfMemoryError())
    with pytest.raises(StartupError, match="memory"):
        Runner(configure(checkpoint, enforce_eager=enforce_eager))
