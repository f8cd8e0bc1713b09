"""How long drafts are, on a worker whose steps take a known time and whose answers are given."""

import random
from collections import Counter, deque
from itertools import chain

import pytest
from msgspec.structs import replace

from kvrelay.decode.role import DecodeRole
from kvrelay.protocol.messages import Delta, Failure
from kvrelay.protocol.sampling import Token
from kvrelay.scheduling.drafting import Drafting
from kvrelay.scheduling.lookup import Lookup
from kvrelay.scheduling.step import ChunkResult
from tests.core.parts import DECODE, DRAWN, FRONTEND, finish, local_submit, reports, worker_core

VOCAB = 5000


def prose(seed, length=300):
    """Common words come often and in no order, so short matches abound and mislead."""
    weights = [1 / rank for rank in range(1, VOCAB + 1)]
    return tuple(random.Random(seed).choices(range(VOCAB), weights, k=length))


def editing(seed):
    """A prompt, and an answer that changes one of its tokens in 25."""
    file = prose(seed)
    return file, tuple(VOCAB - at if at % 25 == 24 else token for at, token in enumerate(file))


def chatting(seed):
    return prose(seed), prose(-1 - seed)


class Worker:
    """A step takes 1 s, and `row_s` more for each row. One that was not planned ahead, `wait_s`."""

    def __init__(self, streams, speculation, row_s=0.1, wait_s=0.03, model_is_right=0.0, **core):
        self.core = worker_core(
            DECODE,
            DecodeRole,
            num_blocks=4000,
            prompt_tokens=32,
            step_tokens=8192,
            slow_steps=True,
            speculation=speculation,
            max_seqs=64,
            **core,
        )
        self.core.info = replace(self.core.info, vocab_size=VOCAB)
        self._streams, self._row_s, self._wait_s = streams, row_s, wait_s
        self._model_is_right, self._rng = model_is_right, random.Random(0)
        self.work, self.now_s, self.deltas, self.ended_s = self.core.scheduler.work, 0.0, [], {}
        for room, (prompt, answer) in enumerate(streams):
            submit = local_submit(room, prompt, max_tokens=len(answer), seed=room)
            self.core.on_message(FRONTEND, submit, 0.0)
        self._finish(self.core.next_step(0.0))
        self.now_s, steps = 0.0, deque()
        while self.core.open_rooms:
            steps.extend(iter(lambda: self.core.next_step(self.now_s), None))
            self._finish(steps.popleft())

    def _finish(self, step):
        results = [self._run(chunk) for chunk in step.chunks]
        rows = len(results) + sum(result.drafted for result in results)
        asked = [r.drafted for r, chunk in zip(results, step.chunks, strict=True) if chunk.ask]
        self.now_s += 1 + self._row_s * rows + 0.06 * max(asked, default=0)
        self.now_s += self._wait_s * (step.chunks[0].follows is None)
        self.core.finish_step(results, self.now_s)
        deltas = [report for report in reports(self.core) if isinstance(report, Delta)]
        self.deltas += deltas
        self.ended_s |= {delta.room: self.now_s for delta in deltas if delta.finish}

    def _run(self, chunk):
        due, drafts = self._streams[chunk.sampling.seed][1][chunk.draws[0].position :], chunk.drafts
        if chunk.ask:
            rows = due[: chunk.draft_rows // 2]
            drafts = [token ^ (self._rng.random() > self._model_is_right) for token in rows]
        right = next((at for at, draft in enumerate(drafts) if draft != due[at]), len(drafts))
        return ChunkResult(tuple(map(Token, due[: right + 1])), drafted=len(drafts))


def speedup(streams, speculation="lookup", stream=0, **costs):
    off, on = (Worker(streams, each, **costs).ended_s[stream] for each in ("off", speculation))
    return off / on


def test_a_stream_that_edits_a_file_gets_each_token_once_and_several_times_sooner():
    ((_, answer),) = streams = [editing(1)]
    worker = Worker(streams, "lookup")
    assert [(d.position, d.token.id) for d in worker.deltas] == [*enumerate(answer)][1:]
    assert sum(delta.was_draft for delta in worker.deltas) == worker.work.accepted_drafts
    assert sum(delta.rejected_drafts for delta in worker.deltas) == worker.work.rejected_drafts > 0
    assert speedup(streams) > 3


@pytest.mark.parametrize("count", [1, 16])
def test_prose_loses_next_to_nothing(count):
    assert speedup([chatting(seed) for seed in range(count)]) > 0.98


def test_one_streams_drafts_hardly_slow_a_busy_workers_others():
    streams = [editing(0), *map(chatting, range(1, 16))]
    assert speedup(streams, stream=1) > 0.96


def test_drafts_dwindle_where_their_rows_are_measured_to_cost_more_than_they_gain():
    streams = [editing(1), editing(2), editing(3)]
    cheap, dear = (Worker(streams, "lookup", row_s=row_s).work for row_s in (0.1, 50.0))
    assert dear.accepted_drafts < cheap.accepted_drafts / 2


def test_streams_with_long_texts_take_turns_at_searching(monkeypatch):
    monkeypatch.setattr("kvrelay.scheduling.drafting._SEARCH_TOKENS", 600)
    searched, search, add_to = [[]], Lookup._best_match, Drafting.add_to
    monkeypatch.setattr(Lookup, "_best_match", lambda own: searched[-1].append(own) or search(own))
    monkeypatch.setattr(Drafting, "add_to", lambda *given: searched.append([]) or add_to(*given))
    Worker([(prose(seed), prose(-1 - seed, 100)) for seed in range(7)], "lookup")
    assert max(map(len, searched)) <= 4  # Two to see whether to wait, and two for the step.
    turns = Counter(chain(*searched))
    assert len(turns) == 7 and max(turns.values()) < 2 * min(turns.values())


def test_always_drafts_where_auto_finds_it_too_slow():
    streams = [editing(0), *map(chatting, range(1, 12))]
    auto, always = (Worker(streams, "lookup", wait_s=2, always_drafts=on) for on in (False, True))
    assert auto.work.accepted_drafts < 20 and always.work.accepted_drafts > 200


def test_short_drafts_are_given_up_where_not_planning_ahead_doubles_a_step():
    rng = random.Random(1)
    pairs = [rng.choices(range(VOCAB), k=2) for _ in range(30)]
    streams = [(prose(1), tuple(token for _ in range(600) for token in rng.choice(pairs)))]
    assert speedup(streams) > 1.5
    assert speedup(streams, wait_s=1.1) > 0.97


def test_a_draft_model_is_used_as_far_as_it_is_right():
    assert speedup([chatting(1)], "model", model_is_right=0.8, row_s=0.04) > 2
    assert speedup([(prose(1), prose(2, 2000))], "model", model_is_right=0.05) > 0.97


def test_the_time_that_drafts_take_is_told_apart():
    worker = Worker([editing(1)], "lookup")
    spent_s = 0.1 * (worker.work.accepted_drafts + worker.work.rejected_drafts)
    assert worker.work.drafting_s == pytest.approx(spent_s, rel=0.25)


def test_a_prediction_outside_the_vocabulary_fails_its_room():
    core = worker_core(DECODE, DecodeRole)
    core.on_message(FRONTEND, replace(local_submit(1, (1,), max_tokens=9), prediction=(50,)), 0.0)
    assert reports(core) == [Failure(1, "error", "a token id is outside the vocabulary")]


@pytest.mark.parametrize("host_blocks", [0, 100])
def test_drafts_drop_no_cached_block_that_a_host_tier_would_store(host_blocks):
    options = {"num_blocks": 20, "prompt_tokens": 32, "host_blocks": host_blocks}
    core = worker_core(DECODE, DecodeRole, speculation="lookup", **options)
    submit = local_submit(1, (1,) * 4, max_tokens=40)
    core.on_message(FRONTEND, replace(submit, prediction=(DRAWN,) * 40), 0.0)
    first, pool = core.next_step(0.0), core.scheduler.pool
    cached = pool.allocate(pool.free)
    for block in cached:
        pool.publish(block, bytes([block]))
    pool.release(cached)
    finish(core, first)

    (chunk,) = core.next_step(0.0).chunks

    # The stream's last block has room for three.
    assert len(chunk.drafts) == 3 if host_blocks else len(chunk.drafts) > 3
