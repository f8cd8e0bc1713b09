"""A draft is the draft model's own continuation, whatever its slots held before."""

import json
import shutil

import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer

from harness.checkpoints import VOCAB_SIZE, write_tiny_checkpoint
from kvrelay.loading import memory
from kvrelay.loading.draft_model import ROWS_PER_STREAM, fetch_draft_model
from kvrelay.loading.loader import load_model
from kvrelay.protocol.sampling import Sampling
from kvrelay.runner.draft_model import ModelDrafter
from kvrelay.runner.runner import Runner
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.settings import EngineSettings
from kvrelay.scheduling.step import Ask, Chunk, Draw, Step
from tests.models.driving import Held, random_tokens
from tests.support.families import VARIANTS

GREEDY = Sampling(999, temperature=0)
SAMPLED = Sampling(999, seed=3, temperature=0.8, repetition_penalty=1.5, frequency_penalty=1)
PROMPT = random_tokens(20)


def configure(model, draft_model=None, **changes):
    fields = {"threads": 1, "max_num_seqs": 2, "max_model_len": 128} | changes
    return EngineSettings(model=str(model), draft_model=str(draft_model or model), **fields)


class Rig:
    """A drafter on a clock by which a step takes a second, and a pass `pass_s`."""

    def __init__(self, settings, pass_s=0.0):
        model = fetch_draft_model(settings)
        self.now_s, self.passes = 0.0, []
        self.drafter = ModelDrafter(model, lambda: self.now_s)
        self._fresh = Runner(model.settings)
        run = self.drafter.runner.run

        def timed(step):
            self.now_s += pass_s
            self.passes += [sum(len(chunk.tokens) for chunk in step.chunks)] * bool(step.chunks)
            return run(step)

        self.drafter.runner.run = timed

    def fill(self, *chunks):
        self.now_s += 1
        self.passes.clear()
        filled = self.drafter.fill(Step(chunks), self.drafter.runner.grammars).chunks
        assert [(c.ask, c.draft_rows) for c in filled] == [(None, c.draft_rows) for c in chunks]
        return [chunk.drafts for chunk in filled]

    def continuation(self, chunk, count, tokens=None):
        """From nothing, for each token."""
        (draw,), drawn = chunk.draws, ()
        for _ in range(count):
            held = Held(self._fresh, range(self._fresh.cache.num_blocks))
            draws = (Draw(draw.choice, draw.prompt, draw.generated + drawn),)
            whole = Chunk(
                (tokens or chunk.ask.tokens) + drawn, 0, held.table, chunk.sampling, draws
            )
            drawn += (self._fresh.run(Step((held.with_state(whole),)))[0].drawn[0].id,)
        return drawn


def asking(prompt=PROMPT, answer=(), sampling=GREEDY, *, room=1, choice=0, salt="", **fields):
    tokens, draw = prompt + answer, Draw(choice, prompt, answer)
    ask = Ask((room, choice), salt, tokens, fields.pop("least_chance", 0))
    fields = {"open_rows": 4, "ask": ask} | fields
    return Chunk(tokens[-1:], len(tokens) - 1, (), sampling, (draw,), **fields)


def check_rounds(rig, rounds):
    """Two choices of a request, of whose drafts a changing number are right."""
    answers = [(11,), (12,)]
    for turn in range(rounds):
        chunks = [asking(PROMPT, answer, SAMPLED, choice=k) for k, answer in enumerate(answers)]
        for k, drafts in enumerate(rig.fill(*chunks)):
            assert drafts == rig.continuation(chunks[k], 4 if turn else max(1, len(drafts)))
            answers[k] += (*drafts[: (turn + 2 * k) % 5], 20 + turn)
        assert not turn or max(rig.passes) <= 10


@pytest.mark.parametrize("variant", ["gemma3", "qwen3.5 one head, last layer recurrent"])
def test_drafts_are_the_models_own_draws_after_any_acceptance(tmp_path, variant):
    architecture, config = VARIANTS[variant]
    model = write_tiny_checkpoint(tmp_path, architecture, **config)
    rig = Rig(configure(model, max_num_seqs=3, decode_prompt_tokens=64))
    check_rounds(rig, 6)


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.exhaustive)])
def test_other_backends_draft_alike(tiny_llama, backend):
    changes = {"backend": backend, "dtype": "float32", "decode_prompt_tokens": 64}
    check_rounds(Rig(configure(tiny_llama, **changes)), 2)


def test_a_right_guess_of_the_lookup_saves_passes_and_a_wrong_one_is_replaced(tiny_llama):
    rig = Rig(configure(tiny_llama))
    rig.fill(asking())
    for answer, right, passes in (((11,), 3, 1), ((11, 12), 1, 3)):
        chunk = asking(answer=answer)
        expected = rig.continuation(chunk, 4)
        guess = (*expected[:right], expected[right] ^ 1)
        assert rig.fill(replace(chunk, drafts=guess, open_rows=4 - len(guess))) == [expected]
        assert len(rig.passes) == passes


def test_catching_up_is_spread_over_steps_while_another_stream_gets_drafts(tiny_llama):
    rig, long = Rig(configure(tiny_llama, decode_prompt_tokens=16)), random_tokens(100, 1)
    got = []
    for count in range(6):
        answer = (11,) * count
        late, early = rig.fill(asking(long, answer, room=2), asking(PROMPT[:2], answer))
        assert early and rig.passes[0] <= 16 + 2 * ROWS_PER_STREAM
        got.append(bool(late))
    assert got == [False] * 5 + [True]
    assert late == rig.continuation(asking(long, answer), 4)


def test_no_catching_up_beside_a_prompt_or_for_an_answer_that_is_about_to_end(tiny_llama):
    rig = Rig(configure(tiny_llama))
    assert rig.fill(asking(sampling=replace(GREEDY, max_tokens=3), drafts=(7,))) == [(7,)]
    assert not rig.passes
    rig.fill(asking(room=2), Chunk(random_tokens(32), 0, (), GREEDY))
    assert sum(rig.passes) < ROWS_PER_STREAM


@pytest.mark.parametrize(("salt", "rows"), [("a", 2), ("b", 22)])
def test_a_next_turn_starts_from_the_kv_of_the_last_under_the_same_salt(tiny_llama, salt, rows):
    rig = Rig(configure(tiny_llama))
    rig.fill(asking(salt="a", open_rows=1))
    turn = asking((*PROMPT, 11, 12), room=2, salt=salt)
    (drafts,) = rig.fill(turn)
    assert (rig.passes[0], drafts) == (rows, rig.continuation(turn, max(1, len(drafts))))


def test_a_stream_without_a_slot_waits_for_one_to_fall_idle(tiny_llama):
    rig = Rig(configure(tiny_llama, max_num_seqs=1))
    assert [*map(bool, rig.fill(asking(), asking(room=2)))] == [True, False]
    assert [bool(rig.fill(asking(room=2))[0]) for _ in range(8)] == [False] * 7 + [True]


def test_a_sequence_beyond_its_context_is_read_as_an_opening_and_an_end(tiny_llama, tmp_path):
    short = shutil.copytree(tiny_llama, tmp_path / "short")
    edit(short / "config.json", lambda config: config.update(max_position_embeddings=64))
    rig = Rig(configure(tiny_llama, short, decode_prompt_tokens=64))
    tokens = random_tokens(110)
    for length, cut, count in ((63, 0, 2), (64, 0, 1), (65, 32, 4), (110, 64, 4)):
        chunk = asking(tokens[:length])
        view = tokens[:2] + tokens[2 + cut : length]
        assert rig.fill(chunk) == [rig.continuation(chunk, count, view)]


def test_a_draft_ends_before_a_stop_token_or_an_unlikely_one(tiny_llama):
    rig = Rig(configure(tiny_llama))
    first, second = rig.continuation(asking(), 2)
    assert rig.fill(asking(sampling=replace(GREEDY, stop_token_ids=(second,)))) == [(first,)]
    # A random model is sure of nothing.
    assert rig.fill(asking(room=2, least_chance=0.45)) == [()] and len(rig.passes) == 1


@pytest.mark.parametrize("variant", ["llama", "qwen3.5 one head, last layer recurrent"])
def test_a_draft_goes_on_after_what_a_grammar_forces_and_ends_where_it_forbids(
    tmp_path, monkeypatch, variant
):
    monkeypatch.setattr("kvrelay.runner.grammar._DRAFT_MASKS_S", 1e9)
    architecture, config = VARIANTS[variant]
    model = write_tiny_checkpoint(tmp_path, architecture, **config)
    rig, tokenizer = Rig(configure(model)), Tokenizer.from_file(str(model / "tokenizer.json"))
    forced = tuple(tokenizer.encode("1:2:", add_special_tokens=False).ids)
    letters = replace(GREEDY, allowed_token_ids=tuple(map(tokenizer.token_to_id, "abcdefghij")))
    free = rig.continuation(asking(answer=forced, sampling=letters), 3)
    for answer in ((), (11,)):  # It learns that a pass costs nothing.
        rig.fill(asking(answer=answer, room=2))

    for rest, expected in (("[a-j]+", forced + free), ("[x-z]+", forced)):
        sampling = replace(letters, grammar=f'start: "1:2:" /{rest}/')
        rig.drafter.runner.grammars.prepare(sampling.grammar)
        chunk = asking(sampling=sampling, open_rows=len(forced) + 3)
        assert rig.fill(chunk) == [expected]
        assert rig.passes[1:] == [len(forced), *[1] * (len(expected) - len(forced) - 1)]


def test_a_model_that_is_never_right_all_but_stops_and_resumes_once_it_is(tiny_llama):
    rig, answer = Rig(configure(tiny_llama, max_model_len=512), pass_s=0.4), ()

    def drafting_steps(count, right):
        nonlocal answer
        steps = 0
        for _ in range(count):
            (drafts,) = rig.fill(asking(answer=answer, open_rows=1))
            answer += (
                drafts if drafts and right else (VOCAB_SIZE - 1 - (drafts == (VOCAB_SIZE - 1,)),)
            )
            steps += bool(rig.passes)
        return steps

    drafting_steps(32, right=False)
    assert drafting_steps(32, right=False) == 2
    drafting_steps(128, right=True)
    assert drafting_steps(16, right=True) == 16


def test_a_failure_of_the_draft_model_costs_one_stream_its_drafts(tmp_path):
    rig = Rig(configure(write_tiny_checkpoint(tmp_path, nan_token=7)))
    for count in range(2):
        bad, good = rig.fill(asking((7, 8), (9,) * count), asking(answer=(11,) * count, room=2))
        assert good and not bad


def edit(file, change):
    fields = json.loads(file.read_text())
    change(fields)
    file.write_text(json.dumps(fields))


def test_another_vocabulary_is_refused_but_not_a_further_token(tiny_llama, tmp_path):
    other = shutil.copytree(tiny_llama, tmp_path / "other")
    added = {"added_tokens_decoder": {VOCAB_SIZE: {"content": "<think>"}}}
    edit(other / "tokenizer_config.json", lambda fields: fields.update(added))
    edit(other / "tokenizer.json", lambda fields: None)
    assert fetch_draft_model(configure(tiny_llama, other))

    edit(other / "tokenizer.json", lambda fields: fields["model"]["vocab"].update(a=68, b=67))
    with pytest.raises(StartupError, match=r"--draft-model .* vocabulary .* 67 is 'b', not 'a'"):
        fetch_draft_model(configure(tiny_llama, other))
    assert fetch_draft_model(configure(tiny_llama, other, speculation="off")) is None
    with pytest.raises(StartupError, match="--draft-model /no/such: the model folder"):
        fetch_draft_model(configure(tiny_llama, "/no/such"))


def test_its_memory_comes_out_of_the_pool_and_the_fingerprint_stays(tiny_llama, monkeypatch):
    settings = configure(tiny_llama, max_model_len=2048, private_weights=True)
    drafter = ModelDrafter(fetch_draft_model(settings))
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 95_000_000)
    alone = load_model(settings.model_copy(update={"draft_model": None}))
    beside = load_model(settings, beside_bytes=drafter.held_bytes)
    assert (
        alone.cache.tensor.nbytes - beside.cache.tensor.nbytes >= drafter.runner.cache.tensor.nbytes
    )
    assert alone.fingerprint == beside.fingerprint
