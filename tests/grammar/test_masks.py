"""A worker's mask depends on the grammar and the tokens so far, and on nothing else."""

import itertools
import json
import random
import re
import shutil

import numpy as np
import pytest
from llguidance import LLParserLimits
from tokenizers import Tokenizer

from harness.checkpoints import EOS_TOKEN_ID, VOCAB_SIZE, write_tiny_checkpoint
from harness.ops import GivenLogits
from kvrelay.models.config import read_config
from kvrelay.protocol.sampling import Sampling
from kvrelay.runner import grammar as grammar_module
from kvrelay.runner.grammar import GrammarError, Grammars
from kvrelay.scheduling.step import Chunk, Draw

MODEL_VOCAB = VOCAB_SIZE + 13
EOS = [0, EOS_TOKEN_ID]
RECORDS = 'start: %json {"type": "array", "minItems": 30, "items": {"enum": ["the user", 7, []]}}'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("masks")
    return write_tiny_checkpoint(folder, vocab_size=MODEL_VOCAB, eos_token_id=EOS)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def grammars_of(folder):
    return Grammars(folder, read_config(folder).card)


@pytest.fixture
def grammars(folder):
    return grammars_of(folder)


def allowed(grammars, grammar, tokens=(), **sampling):
    mask = grammars.allowed(Sampling(999, grammar=grammar, **sampling), Draw(0, (), tuple(tokens)))
    assert (mask.shape, mask.dtype) == ((MODEL_VOCAB,), np.bool_)
    return np.flatnonzero(mask).tolist()


@pytest.mark.parametrize("capacity", [2, 1024])
def test_interleaved_answers_get_the_masks_of_a_new_worker(folder, monkeypatch, capacity):
    monkeypatch.setattr(grammar_module, "MAX_CURSORS", capacity)
    monkeypatch.setattr(grammar_module, "MAX_COMPILED", capacity // 2)
    grammars, generator = grammars_of(folder), random.Random(0)
    answers = [(grammar, []) for grammar in (RECORDS, "start: /(the|user| ){60}/") * 3]
    for _ in range(90):
        grammar, tokens = generator.choice(answers)
        if tokens and generator.random() < 0.3:
            with pytest.raises(GrammarError, match="does not match"):
                allowed(grammars, grammar, [*tokens, 1])
        ids = allowed(grammars, grammar, tokens)
        assert ids == allowed(grammars_of(folder), grammar, tokens)
        tokens.append(generator.choice(ids))
    assert all(len(each.cursors) <= capacity for each in grammars._compiled.values())


def test_the_usual_step_reads_one_token(grammars, monkeypatch):
    counts, read = [], grammar_module._read
    monkeypatch.setattr(grammar_module, "_read", lambda m, t: counts.append(len(t)) or read(m, t))
    tokens = []
    for _ in range(40):
        tokens.append(allowed(grammars, RECORDS, tokens)[-1])
    assert counts == [0] + [1] * 39


def test_every_eos_and_stop_token_is_allowed_just_where_the_text_may_end(grammars, tokenizer):
    a, b, stop = map(tokenizer.token_to_id, "qz!")
    masks = [
        allowed(grammars, "start: /qz?/", tokens, stop_token_ids=(stop,))
        for tokens in ([], [a], [a, b], [a, EOS_TOKEN_ID])
    ]
    assert masks == [[a], [*EOS, stop, b], [*EOS, stop], [*EOS, stop]]


def test_free_text_has_no_special_token_and_no_id_that_the_tokenizer_lacks(grammars):
    ids = allowed(grammars, "start: /(?s:.+)/")
    assert (min(ids), max(ids) < VOCAB_SIZE) == (3, True)


@pytest.mark.parametrize(("pattern", "length"), [("q{1,9}", 5), ("q{1,2}", 2)])
def test_min_tokens_holds_until_the_grammar_has_nothing_left(grammars, tokenizer, pattern, length):
    logits = np.zeros(MODEL_VOCAB, np.float32)
    logits[EOS_TOKEN_ID] = 9
    grammar = f"start: /{pattern}/"
    sampling = Sampling(99, temperature=0, min_tokens=5, stop_token_ids=(*EOS,), grammar=grammar)
    sampler, tokens = GivenLogits(MODEL_VOCAB, grammars=grammars), ()
    while EOS_TOKEN_ID not in tokens:
        (result,) = sampler.draw([(sampling, Draw(0, (), tokens))], logits[None])
        tokens += (result.drawn[0].id,)
    assert tokenizer.decode(tokens) == "q" * length


@pytest.mark.parametrize(
    ("grammar", "cause"), [(r"start: /[^\s\S]/", "no token continues it"), ("start: oops", "oops")]
)
def test_a_dead_end_or_a_bad_grammar_is_a_sampling_error(grammars, grammar, cause):
    assert not grammars.is_prepared(grammar)
    grammars.prepare(grammar)
    assert grammars.is_prepared(grammar)
    with pytest.raises(GrammarError, match=cause):
        allowed(grammars, grammar)


def test_answers_do_not_use_up_each_others_lexer_budget(grammars, tokenizer, monkeypatch):
    limits = LLParserLimits(max_lexer_states=300, verbose_errors=False)
    monkeypatch.setattr(grammar_module, "_LIMITS", limits)
    generator, compiled = random.Random(0), set()
    grammar = "start: /[qz]*q[qz]{12}/"
    for _ in range(60):
        tokens = []
        for _ in range(20):
            ids = [i for i in allowed(grammars, grammar, tokens) if i not in EOS]
            tokens.append(generator.choice(ids))
        assert re.fullmatch("[qz]{20}", tokenizer.decode(tokens))
        compiled.add(grammars._compiled[grammar])
    assert len(compiled) > 1


def test_a_tokenizer_may_have_more_tokens_than_its_model(folder, tmp_path):
    file = shutil.copytree(folder, tmp_path / "model") / "tokenizer.json"
    tokenizer = Tokenizer.from_file(str(file))
    tokenizer.add_special_tokens([f"<image_{index}>" for index in range(100)])
    assert tokenizer.get_vocab_size() > read_config(folder).card.vocab_size
    tokenizer.save(str(file))
    larger, usual = grammars_of(file.parent), grammars_of(folder)
    assert list(allowed(larger, RECORDS)) == list(allowed(usual, RECORDS))


def test_a_tokenizer_that_llguidance_cannot_read_fails_only_grammars(folder, tmp_path):
    file = shutil.copytree(folder, tmp_path / "model") / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"decoder": None}))
    grammars = grammars_of(file.parent)
    assert grammars.problem and grammars_of(folder).problem is None
    grammars.prepare(RECORDS)
    with pytest.raises(GrammarError, match="tokenizer"):
        allowed(grammars, RECORDS)


def test_grammars_that_outgrow_the_budget_are_dropped_and_give_the_same_masks(folder, monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(grammar_module.time, "thread_time", lambda: next(ticks) / 1000)
    budget_s, generator = 0.1, random.Random(0)
    small = Grammars(folder, read_config(folder).card, budget_s * grammar_module.BYTES_PER_CPU_S)
    large = grammars_of(folder)
    answers = [(f"start: /.*[aeiou].{{{24 + k}}}/", []) for k in range(4)]
    for grammar, tokens in answers * 80:
        ids = allowed(small, grammar, tokens)
        assert ids == allowed(large, grammar, tokens)
        tokens.append(generator.choice([i for i in ids if i not in EOS]))
        assert sum(e.built_s + e.masked_s for e in small._compiled.values()) < 1.1 * budget_s


def test_drafts_end_where_the_grammar_forbids_them_and_go_on_with_what_it_forces(
    grammars, tokenizer, monkeypatch
):
    monkeypatch.setattr(grammar_module, "_DRAFT_MASKS_S", 1e9)
    grammar = 'start: /[0-9]+/ ": the user" /[0-9]/'
    one, colon, letter = (tokenizer.token_to_id(each) for each in "1:x")
    allowed(grammars, grammar)
    assert grammars.drafts(grammar, (one,), (one, letter, one), 8) == (one,)
    drafts = grammars.drafts(grammar, (one,), (one, colon, letter), 20)
    assert tokenizer.decode(list(drafts)) == "1: the user"
    assert grammars.drafts(grammar, (one,), (one, colon), 3) == drafts[:3]
    space = tokenizer.encode(" ", add_special_tokens=False).ids[0]
    assert space != drafts[2]  # It spells the forced text in a way that is never drawn.
    assert grammars.drafts(grammar, (one,), (one, colon, space), 20) == drafts
    monkeypatch.setattr(grammar_module, "_DRAFT_MASKS_S", -1e-12)
    assert grammars.drafts(grammar, (one,), (one, colon), 3) == ()  # Masks take too long.


@pytest.mark.parametrize("accepted", [0, 1, 3])
def test_after_drafts_a_matcher_goes_on_without_reading_the_answer_again(
    grammars, tokenizer, monkeypatch, accepted
):
    grammar = "start: /1*2[0-9]/ | /1*3[a-z]/"
    one, two, three = (tokenizer.token_to_id(each) for each in "123")
    known, drafts = (one,) * 50, (one, one, one, two)
    allowed(grammars, grammar, known)
    sampling = Sampling(999, grammar=grammar)
    grammars.on_step([Chunk((one,), 50, (), sampling, (Draw(0, (), known),), drafts=drafts)])
    for count in range(len(drafts) + 1):
        allowed(grammars, grammar, known + drafts[:count])
    grammars.on_step([])
    reads, read = [], grammar_module._read
    monkeypatch.setattr(grammar_module, "_read", lambda m, new: reads.append(new) or read(m, new))

    after = allowed(grammars, grammar, (*known, *drafts[:accepted], three))

    assert tokenizer.token_to_id("x") in after and one not in after
    assert reads == [(*drafts[:accepted], three)]


def verify(grammars, grammar, known, drafts, choices=1):
    """What a step asks of the grammars for each of its choices."""
    draws = (Draw(0, (), known),)
    chunk = Chunk(known[-1:], len(known), (), Sampling(999, grammar=grammar), draws, drafts=drafts)
    grammars.on_step([chunk] * choices)
    for count in [*range(len(drafts) + 1)] * choices:
        allowed(grammars, grammar, known + drafts[:count])


def test_choices_with_the_same_tokens_and_drafts_do_not_read_the_answer_again(
    grammars, tokenizer, monkeypatch
):
    grammar, one = "start: /1*2/", (tokenizer.token_to_id("1"),)
    allowed(grammars, grammar, one * 50)
    reads, read = [], grammar_module._read
    monkeypatch.setattr(grammar_module, "_read", lambda m, new: reads.append(new) or read(m, new))
    for known in (50, 52, 56):
        verify(grammars, grammar, one * known, one * 3, choices=2)
    assert max(map(len, reads)) <= 4


def test_accepted_drafts_and_ended_answers_leave_no_matchers_behind(grammars, tokenizer):
    grammar, one = "start: /1*3/", (tokenizer.token_to_id("1"),)
    allowed(grammars, grammar)
    compiled = grammars._find(grammar)
    for known in range(1, 120, 3):
        grammars.drafts(grammar, one * known, one * 2, 2)
        verify(grammars, grammar, one * known, one * 2)
    assert len(compiled.bookmarks) + len(compiled.cursors) < 12
    for _ in range(8):
        grammars.on_step([])
    assert not compiled.bookmarks


def test_drafts_end_where_masks_turn_slow(grammars, tokenizer, monkeypatch):
    grammar, one = "start: /1*4/", (tokenizer.token_to_id("1"),)
    allowed(grammars, grammar)
    masks, compute = [], grammar_module.LLMatcher.compute_bitmask
    monkeypatch.setattr(
        grammar_module.LLMatcher, "compute_bitmask", lambda m: masks.append(1) or compute(m)
    )
    monkeypatch.setattr(grammar_module.time, "thread_time", lambda: 0.002 * len(masks))
    grammars._find(grammar).last_mask_s = 0.0
    assert grammars.drafts(grammar, one, one * 31, 31) == one * 3
