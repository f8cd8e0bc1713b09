"""The host's side of resident tables and histories, against a copy that gets only their changes."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvrelay.kv.footprint import NO_BLOCK
from kvrelay.kv.layout import KvCache, KvLayout
from kvrelay.protocol.sampling import Sampling
from kvrelay.runner.arrays import indices
from kvrelay.runner.batch import Batcher
from kvrelay.runner.histories import Histories
from kvrelay.runner.tables import ResidentPlacement, ResidentTables, StepTables
from kvrelay.scheduling.step import Chunk, Draw

BLOCKS, SLOTS, ROWS, TILE = 500, 6, 40, 4


def upload(changes, device):
    packed = changes.packed()
    places, values = packed[1:].reshape(2, packed[0])
    assert len(set(places)) == len(places), "a kernel writes them in no order"
    device[places] = values
    changes.clear()
    return len(places)


class Tables:
    """A block holds one token, so a table has a row for each position."""

    def __init__(self, windows=(None,)):
        layout = KvLayout(torch.float32, 1, 1, range(1), 2, 1, windows=windows)
        cache = KvCache(layout, torch.empty(BLOCKS, *layout.block_shape))
        self.groups, self.resident = len(windows), ResidentTables(cache, SLOTS, ROWS, TILE)
        self.cache, self.device = cache, self.resident.empty().tables.flatten()

    def place(self, tables, followed=None):
        last = indices([len(table) // self.groups - 1 for table in tables])
        followed, chunks = indices(followed or [-1] * len(last)), indices(range(len(last)))
        return self.resident.place(StepTables([*map(tuple, tables)], last, followed, chunks, last))

    def step(self, tables, followed=None):
        """Check what a kernel would read for each table. Return how many entries were uploaded."""
        placement = self.place(tables, followed)
        uploaded = upload(placement.changes, self.device)
        assert len(set(placement.sequences)) == len(tables)
        for group, part in enumerate(placement.by_group(self.groups)):
            for table, slot in zip(tables, part.sequences, strict=True):
                own = table[group :: self.groups]
                found = self.device.reshape(part.tables.shape)[slot, : len(own)]
                expected = [own[-1] if block == NO_BLOCK else block for block in own]
                unread = max(0, own.count(NO_BLOCK) - TILE)
                assert found.tolist()[unread:] == expected[unread:]
                assert 0 <= found.min() <= found.max() < BLOCKS
        return uploaded


@pytest.mark.parametrize("windows", [(None,), (3,), (None, 3, 3)])
def test_the_devices_tables_follow_growth_windows_forks_reuse_and_failed_steps(windows):
    rng, tables, live, groups = random.Random(0), Tables(windows), [], len(windows)
    for _ in range(400):
        live = [table for table in live if len(table) < groups * 30 and rng.random() > 0.08]
        if len(live) < SLOTS:  # A fork, a twin or a newcomer. Their blocks are seldom new.
            live.append(rng.choice([*(table[:] for table in live), []]))
        for table in live:
            table += rng.choices(range(30), k=groups * rng.choice([not table] * 3 + [1, 1, 7]))
            for group, window in enumerate(windows):
                gone = range(group, len(table) - groups * (window or ROWS), groups)
                for entry in gone:
                    table[entry] = NO_BLOCK
        chosen = rng.sample(live, rng.choice([len(live)] * 4 + [1]))
        if rng.random() < 0.1:
            tables.place(chosen)  # It is never launched.
        elif rng.random() < 0.1:
            with pytest.raises(ValueError, match="outside the pool"):
                tables.place([chosen[0] + [BLOCKS] * groups, *chosen[1:]])
        else:
            tables.step(chosen, rng.choices(range(-1, SLOTS + 2), k=len(chosen)))  # Only hints.


def test_a_step_uploads_only_the_new_blocks_in_any_order_of_sequences():
    tables, live = Tables(), [[*range(at, at + 20)] for at in range(1, 121, 20)]
    assert tables.step(live) == 120
    assert tables.step(live[::-1]) == 0
    live[1] += [200]
    live[4] += [201, 202, 203]
    assert tables.step(live[1:]) == 4
    live[5] += range(210, 220)
    assert tables.step([live[5], live[1], live[2], [230]], followed=[4, 0, -1, -1]) == 11


def test_a_window_that_moves_uploads_no_more_as_its_sequence_grows():
    tables = Tables((3,))
    uploads = [tables.step([[NO_BLOCK] * at + [at, at + 1, at + 2]]) for at in range(30)]
    assert max(uploads) == TILE + 1


def test_long_rope_follows_a_chunk_whatever_its_slot():
    tables, sampling = Tables(), Sampling(9)
    spec = SimpleNamespace(vocab_size=9, long_rope_after=10)
    batcher = Batcher(spec, tables.cache, ROWS, tables.resident)
    short, long = Chunk((1,), 0, (3,), sampling), Chunk((1,), 0, (4,), sampling, long_rope=True)
    assert batcher.build([short, long]).rows.rotary_rows.tolist() == [0, 10]
    assert batcher.build([long, short]).rows.rotary_rows.tolist() == [10, 0]
    assert batcher.build([short]).rows.rotary_rows.tolist() == [0]


def test_a_step_that_the_slots_cannot_hold_brings_its_own_tables():
    for step in ([[block] for block in range(SLOTS + 1)], [[*range(ROWS + 1)]]):
        placement = Tables().place(step)
        assert not isinstance(placement, ResidentPlacement)
        assert placement.tables.tolist() == step


def place_all(histories, device, cases):
    """Check what a kernel would read for each draw. Return how many tokens were uploaded."""
    histories.begin_step()
    places = [histories.place(*case) for case in cases]
    uploaded = upload(histories.changes, device)
    for (sampling, draw), (start, answer, end) in zip(cases, places, strict=True):
        assert tuple(device[start:answer]) == draw.prompt * (sampling.repetition_penalty != 1)
        assert tuple(device[answer:end]) == draw.generated
    return uploaded


def test_the_devices_histories_follow_stand_ins_drafts_rewinds_and_failed_steps():
    rng, histories = random.Random(0), Histories(max_seqs=8, context_len=300)
    device, prompt = np.zeros(histories.size, np.int32), (7, 8, 9)
    samplings = Sampling(9, repetition_penalty=2), Sampling(9, presence_penalty=1)
    # The last two look like one stream.
    streams = [(samplings[0], 0), (samplings[0], 1), (samplings[1], 0), (samplings[1], 0)]
    answers = [(1,)] * len(streams)

    def tokens(count):
        return tuple(rng.choices(range(3), k=count))

    for _ in range(600):
        cases = []
        for at in rng.sample(range(len(streams)), rng.choice([1, 3, 4, 4])):
            (sampling, choice), answer = streams[at], answers[at]
            drafts = tokens(rng.choice([0, 0, 4]))
            if not drafts and rng.random() < 0.5:
                answer = (*answer[:-1], ~at)
            for count in range(len(drafts) + 1):
                cases.append((sampling, Draw(choice, prompt, answer + drafts[:count])))
            kept = rng.randrange(len(answer)) if rng.random() < 0.03 else len(answer) % 200
            answers[at] = answers[at][:kept] + tokens(rng.choice([1, 1, 3]))
        if rng.random() < 0.05:  # It is never launched, and its stand-ins must not be either.
            histories.begin_step()
            histories.place(samplings[0], Draw(5, prompt, (-999,)))
        place_all(histories, device, cases)
        assert -999 not in device


def test_a_step_uploads_only_the_end_of_a_history():
    histories, sampling = Histories(1, 4000), Sampling(9, repetition_penalty=2)
    device, prompt = np.zeros(histories.size, np.int32), (3,) * 1000
    draws = [Draw(0, prompt, (*range(length), -1)) for length in range(500)]
    uploads = [place_all(histories, device, [(sampling, draw)]) for draw in draws]
    assert uploads == [1001] + [2] * 499


def test_histories_that_fill_most_of_their_room_are_not_uploaded_again():
    histories, sampling = Histories(1, 1000), Sampling(9, repetition_penalty=2)
    device, prompt = np.zeros(histories.size, np.int32), (3,) * 800
    steps = [[(sampling, Draw(at, prompt, (1,) * size)) for at in (0, 1)] for size in (1, 2, 3)]
    assert [place_all(histories, device, cases) for cases in steps] == [1602, 4, 4]


def test_a_history_that_finds_no_room_is_left_to_be_uploaded():
    histories = Histories(1, 10)
    histories.begin_step()
    assert histories.place(Sampling(9, presence_penalty=1), Draw(0, (), (1,) * 200)) is None
    assert not histories.changes
