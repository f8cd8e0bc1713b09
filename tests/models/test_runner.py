"""One answer, whatever else is in the step or was in the blocks; and errors that stay put."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest
import torch
from msgspec.structs import replace

from harness.checkpoints import write_tiny_checkpoint
from kvrelay.kernels.cpu.backend import instruction_sets
from kvrelay.loading.loader import RankGroup, load_model
from kvrelay.protocol.sampling import Sampling
from kvrelay.runner.runner import Runner
from kvrelay.runtime.settings import EngineSettings
from kvrelay.scheduling.step import Chunk, ChunkResult, Draw, Step
from tests.models.driving import (
    SAMPLING,
    check_drafts,
    follower,
    generate,
    random_tokens,
    score,
    start,
    whole_prompt,
)

TOKENS = random_tokens(290)
BACKENDS = pytest.mark.parametrize("backend", ["native", "torch"])


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_logprobs_have_the_same_bits_in_any_crowd_chunks_blocks_and_threads(
    tiny_llama: Path, monkeypatch: pytest.MonkeyPatch, instruction_set: str
) -> None:
    monkeypatch.setenv("KVRELAY_CPU_ISA", instruction_set)
    runner = start(tiny_llama)
    assert instruction_set in runner.model.description
    alone = score(runner, TOKENS, len(TOKENS))
    crowd = tuple(
        whole_prompt(random_tokens(length, seed), range(40 * seed, 40 * seed + 40))
        for seed, length in enumerate((5, 1, 70))
    )
    for chunk, block_size, threads in [(1, 16, 1), (7, 3, 2), (64, 32, 5), (129, 1000, 3)]:
        runner = start(tiny_llama, block_size=block_size, threads=threads)
        assert score(runner, TOKENS, chunk) == alone
        assert score(runner, TOKENS, chunk, crowd) == alone


@pytest.mark.skipif("avx512" not in instruction_sets(), reason="needs AVX-512")
def test_avx2_and_avx512_give_the_same_bits(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    write_tiny_checkpoint(tmp_path, "qwen3", head_dim=40, hidden_size=76)
    wide = score(start(tmp_path), TOKENS, 100)
    monkeypatch.setenv("KVRELAY_CPU_ISA", "avx2")
    assert score(start(tmp_path), TOKENS, 100) == wide


def test_an_answer_resumes_exactly_from_its_tokens_on_another_thread(tiny_llama: Path) -> None:
    prompt, runner = TOKENS[:120], start(tiny_llama)
    answer = generate(start(tiny_llama), prompt, 20)
    accepted = tuple(token.id for token in answer[:-1])
    chunk = whole_prompt(prompt + accepted, range(50, 60), draws=(Draw(0, prompt, accepted),))
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(runner.run, Step((chunk,))).result() == [ChunkResult((answer[-1],))]


@BACKENDS
@pytest.mark.parametrize("garbage", [torch.nan, torch.inf, 6e4])
def test_stale_blocks_never_show(tiny_llama: Path, backend: str, garbage: float) -> None:
    clean, stale = start(tiny_llama, backend=backend), start(tiny_llama, backend=backend)
    stale.cache.tensor.fill_(garbage)
    crowd = (whole_prompt(TOKENS[:1], [3]),)
    for chunk in (1, 37):
        assert score(stale, TOKENS[:50], chunk, crowd) == score(clean, TOKENS[:50], chunk, crowd)


@BACKENDS
def test_blocks_copied_by_address_or_by_a_step_carry_the_context(
    tiny_llama: Path, backend: str
) -> None:
    sender, receiver = start(tiny_llama, backend=backend), start(tiny_llama, backend=backend)
    prompt = TOKENS[:40]
    assert sender.run(Step((whole_prompt(prompt[:-1], (4, 9, 2), draws=()),))) == [ChunkResult()]

    def last_token(*blocks: int) -> Chunk:
        return Chunk(prompt[-1:], 39, blocks, SAMPLING, (Draw(0, prompt, ()),))

    source, destination = (r.cache.tensor.view(-1).view(torch.uint8) for r in (sender, receiver))
    size = sender.cache.layout.block_bytes
    for to, block in enumerate((4, 9, 2)):
        destination[to * size : (to + 1) * size] = source[block * size : (block + 1) * size]
    assert receiver.run(Step((), copies=((2, 7),))) == []

    expected = sender.run(Step((last_token(4, 9, 2),)))
    assert receiver.run(Step((last_token(0, 1, 7),))) == expected
    assert receiver.run(Step((last_token(0, 1, 8),), copies=((2, 8),))) == expected
    assert receiver.run(Step((last_token(0, 1, 9),))) != expected


def test_a_chunk_scores_and_draws_several_choices_at_once(tiny_llama: Path) -> None:
    runner, prompt = start(tiny_llama, max_num_batched_tokens=8), TOKENS[:30]
    draws = tuple(Draw(choice, prompt, ()) for choice in range(8))
    (result,) = runner.run(Step((whole_prompt(prompt, (0, 1), draws=draws, scored=prompt[1:20]),)))
    assert list(result.scores) == score(runner, prompt, 4)[:19]
    assert result.drawn[0] == generate(runner, prompt, 1)[0]
    assert len(result.drawn) == 8
    assert len(set(result.drawn)) > 1


@BACKENDS
def test_nan_logits_fail_only_their_chunk_and_spare_its_prefix(
    tmp_path: Path, backend: str
) -> None:
    runner = start(write_tiny_checkpoint(tmp_path, nan_token=7), backend=backend)
    poisoned = (*TOKENS[:17], 7, *TOKENS[18:25])
    bad, good = (
        whole_prompt(poisoned, (0, 1), scored=poisoned[1:]),
        whole_prompt(TOKENS[:20], (2, 3)),
    )
    failed, served = runner.run(Step((bad, good)))
    assert failed == ChunkResult(error="the model's logits are not finite (NaN or infinity)")
    (reused,) = runner.run(Step((replace(good, tokens=TOKENS[16:20], start=16, blocks=(0, 4)),)))
    (alone,) = runner.run(Step((good,)))
    for result in (served, reused):
        assert result.drawn[0].id == alone.drawn[0].id
        assert result.drawn[0].logprob == pytest.approx(alone.drawn[0].logprob, abs=0.01)


@BACKENDS
@pytest.mark.parametrize(
    "fault",
    [
        {"tokens": (10**6,)},
        {"tokens": ()},
        {"blocks": (400,)},
        {"blocks": ()},
        {"scored": (10**6,)},
        {"drafts": (10**6,)},
        {"drafts": (1,) * 8},
        {"sampling": Sampling(max_tokens=1, logit_bias=((10**6, 1.0),))},
    ],
)
def test_a_chunk_that_raises_fails_alone(
    tiny_llama: Path, backend: str, fault: dict[str, Any]
) -> None:
    runner = start(tiny_llama, backend=backend)
    before, guilty, after = (whole_prompt(random_tokens(9, seed), [seed]) for seed in range(3))
    results = runner.run(Step((before, replace(guilty, **fault), after)))
    assert results[1].error
    # Torch's bits depend on the batch, which keeps the guilty chunk only if it fails in its draw.
    batch = (before, guilty, after) if "sampling" in fault else (before, after)
    assert results[::2] == runner.run(Step(batch))[:: len(batch) - 1]
    assert results[0].drawn


@pytest.mark.parametrize(
    "options", [{}, {"presence_penalty": -50.0}, {"grammar": "start: /a[0-9]/"}]
)
def test_a_chunk_takes_its_token_from_the_step_before(tiny_llama: Path, options: Any) -> None:
    runner, sampling = start(tiny_llama), replace(SAMPLING, **options)
    broken, chunk = whole_prompt((), [0]), whole_prompt(TOKENS[:9], [1], sampling=sampling)
    first = runner.launch(Step((broken, chunk)))
    second = runner.launch(Step((follower(chunk, 1), follower(broken, 0))))
    assert [*first()[1].drawn, *second()[0].drawn] == generate(runner, TOKENS[:9], 2, sampling)


@BACKENDS
@pytest.mark.parametrize(
    "options",
    [{}, {"frequency_penalty": -9.0, "repetition_penalty": 3.0}, {"grammar": "start: /(a[0-9])+/"}],
)
def test_a_step_advances_by_the_drafts_that_are_right(
    tiny_llama: Path, backend: str, options: Any
) -> None:
    check_drafts(start(tiny_llama, backend=backend), replace(SAMPLING, **options), (0, 1, 4))


def test_an_exception_in_the_model_fails_one_request_but_the_whole_of_a_rank(
    tiny_llama: Path,
) -> None:
    settings = EngineSettings(model=str(tiny_llama), backend="torch", threads=1, kv_blocks=4)
    good, bad = whole_prompt(TOKENS[:3], [0]), whole_prompt((7,), [1])

    def fragile(group: RankGroup) -> Runner:
        loaded = load_model(settings, group)
        embed = loaded.backend.embed

        def failing(table: Any, ids: Any, out: Any) -> None:
            if 7 in ids:
                raise ArithmeticError
            embed(table, ids, out)

        loaded.backend.embed = failing
        return Runner(settings, loaded)

    runner = fragile(RankGroup())
    served, failed = runner.run(Step((good, bad)))
    assert failed.error == "the model failed on this request: ArithmeticError"
    assert [served] == runner.run(Step((good,)))
    with pytest.raises(ArithmeticError):
        fragile(RankGroup(reduce=lambda x: None)).run(Step((good, bad)))
