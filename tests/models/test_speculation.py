"""A worker's core on a real runner gives the same tokens and logprobs with drafts as without."""

from collections import defaultdict, deque

import pytest
from msgspec.structs import replace

from harness.checkpoints import EOS_TOKEN_ID, write_tiny_checkpoint
from kvrelay.decode.role import DecodeRole
from kvrelay.protocol.messages import Delta, Failure, PromptResult
from kvrelay.runner.drafts import finish_drafts
from kvrelay.scheduling.scheduler import Limits
from kvrelay.worker.core import WorkerConfig, WorkerCore
from tests.core.parts import DECODE, FRONTEND, info, local_submit, reports
from tests.models.driving import random_tokens, start
from tests.support.families import VARIANTS
from tests.support.tiers import exhaustive

PROMPT = random_tokens(23)
FORM = 'start: (/[a-z]{1,4}/ ": the user asks a question, ")+ "."'
SAMPLINGS = [
    {"temperature": 0.0},
    {"top_k": 40, "top_p": 0.9, "min_p": 0.01, "logit_bias": ((70, 2.0),)},
    {"presence_penalty": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.2},
    {"allowed_token_ids": (60, 61, 62), "bad_words": ((60, 61), (62, 62, 62))},
    {"stop_token_ids": tuple(range(20, 60)), "min_tokens": 21},
    {"grammar": FORM},
]


def serve(runner, submits, speculation, num_blocks=None):
    """Each choice's tokens and finish reasons, and the scheduler that made them."""
    footprint = runner.cache.layout.footprint(64)
    own = replace(
        info(DECODE, num_blocks=num_blocks or runner.cache.num_blocks),
        vocab_size=runner.model.card.vocab_size,
        block_size=footprint.block_size,
        windows=footprint.windows,
        state_blocks=footprint.state_blocks,
        step_tokens=64,
    )
    limits = Limits(8, 64, 32, runner.model.decoder.spec.long_rope_after, False, speculation)
    core = WorkerCore(own, b"", WorkerConfig(limits, 100, 1e9, 1e9), DecodeRole)
    for submit in submits:
        core.on_message(FRONTEND, submit, 0.0)
    flights, answers = deque(), defaultdict(list)
    while core.open_rooms or flights:
        while step := core.next_step(0.0):
            flights.append(runner.launch(finish_drafts(step, runner.grammars)))
        core.finish_step(flights.popleft()(), 0.0)
    for report in reports(core):
        assert not isinstance(report, Failure), report
        for delta in report.firsts if isinstance(report, PromptResult) else [report]:
            if isinstance(delta, Delta):
                answers[delta.room, delta.choice].append((delta.token, delta.finish))
    assert core.load().blocks.held == 0
    return answers, core.scheduler


@pytest.fixture(autouse=True)
def masks_are_never_too_slow(monkeypatch):
    monkeypatch.setattr("kvrelay.runner.grammar._DRAFT_MASKS_S", 1e9)


def request(room, **sampling):
    return local_submit(room, PROMPT, max_tokens=50, seed=room, logprobs=2, **sampling)


def predicted(submit, answers):
    """With its first choice's answer as its prediction, but for two edits and a tail."""
    ids = [token.id for token, _ in answers[submit.room, 0]]
    return replace(submit, prediction=(*ids[:13], 9, *ids[14:30], *ids[33:], *PROMPT))


@pytest.fixture(
    scope="module",
    params=[
        "llama",
        "qwen3.5 experts",
        *map(exhaustive, ["gemma3", "gpt_oss", "qwen3_moe", "mistral window", "phi3 longrope"]),
    ],
)
def runner(request, tmp_path_factory):
    family, config = VARIANTS[request.param]
    return start(write_tiny_checkpoint(tmp_path_factory.mktemp("model"), family, **config))


@pytest.mark.parametrize("sampling", SAMPLINGS, ids=lambda sampling: next(iter(sampling)))
def test_drafts_change_no_bit_of_an_answer(runner, sampling):
    submit = replace(request(1, **sampling), choices=(0, 1))
    expected, plain = serve(runner, [submit], "off")
    answers, drafting = serve(runner, [predicted(submit, expected)], "lookup")
    assert answers == expected
    assert drafting.work.accepted_drafts > 10 and drafting.work.rejected_drafts > 0
    assert plain.work.accepted_drafts + plain.work.rejected_drafts == 0


def test_what_a_grammar_forces_is_drafted_the_first_time(runner):
    grammar = 'start: /[a-z]/ ": the user asks a question, and one worker writes"'
    once = request(1, grammar=grammar, stop_token_ids=(EOS_TOKEN_ID,))
    expected, plain = serve(runner, [replace(once, prompt=(5,))], "off")
    answers, drafting = serve(runner, [replace(once, prompt=(5,))], "lookup")
    assert answers == expected
    assert drafting.work.steps < plain.work.steps / 2


def test_a_draft_after_the_stop_token_cannot_fail_the_answer(runner):
    # Only 60, 61, 62 can be said, and then nothing.
    banned = [(a, b) for a in (60, 61, 62) for b in (60, 61, 62) if b != a + 1]
    sampling = {"allowed_token_ids": (60, 61, 62), "logit_bias": ((60, 100.0),)}
    submit = request(1, **sampling, bad_words=tuple(banned), stop_token_ids=(62,))
    expected, _ = serve(runner, [submit], "off")
    answers, drafting = serve(runner, [replace(submit, prediction=(60, 61, 62, 60))], "lookup")
    assert answers == expected and [token.id for token, _ in answers[1, 0]] == [60, 61, 62]
    assert drafting.work.accepted_drafts == 1


def test_drafts_change_no_bit_in_a_pool_so_small_that_streams_are_preempted(runner):
    submits = [request(room, **sampling) for room, sampling in enumerate(SAMPLINGS)]
    expected, _ = serve(runner, submits, "off")
    blocks = 2 * runner.cache.layout.footprint(64).most_held(len(PROMPT) + 50) + 1
    answers, drafting = serve(runner, [predicted(s, expected) for s in submits], "lookup", blocks)
    assert answers == expected
    assert drafting.preemptions and drafting.work.accepted_drafts
