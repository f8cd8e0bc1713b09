"""The search among candidates, and the folder in which workers remember its winners."""

import fcntl
import json
import operator
from concurrent.futures import ThreadPoolExecutor
from itertools import count, cycle
from threading import Event

import pytest

from kvrelay.kernels import tuner as tuners
from kvrelay.kernels.search import Candidate, search
from kvrelay.kernels.tuner import CachingTuner, Untuned


def fail():
    raise RuntimeError("at 3:4:\n    x = y\nout of shared memory")


def unexpected():
    pytest.fail("it should not have run")  # No search catches this: it is not an `Exception`.


def candidate(name, *seconds, result=1):
    return Candidate(name, lambda: result, cycle(seconds).__next__ if seconds else unexpected)


OLD, NEW = candidate("old", 10), candidate("new", 5)
UNTIMED = candidate("old"), [candidate("new")]


def choose(tuner, incumbent=OLD, challengers=(NEW,), subject="job", **options):
    return tuner.choose(subject, incumbent, challengers, operator.eq, **options)


def test_the_fastest_candidate_that_builds_and_agrees_wins():
    challengers = [
        candidate("wrong", 1, result=2),
        Candidate("unbuilt", fail, unexpected),
        Candidate("fails when timed", lambda: 1, fail),
        candidate("fast", 7),
        NEW,
    ]
    verdict = search(OLD, challengers, operator.eq)
    assert (verdict.winner, verdict.seconds) == ("new", {"old": 10, "fast": 7, "new": 5})
    assert verdict.dropped == {
        "wrong": "its result differs",
        "unbuilt": "RuntimeError: out of shared memory",
        "fails when timed": "RuntimeError: out of shared memory",
    }


@pytest.mark.parametrize(
    ("old", "new", "winner"),
    [((10,), (9.8,), "old"), ((10,), (9.6,), "new"), ((99, 10, 99), (11,), "old")],
)
def test_neither_a_small_gain_nor_a_disturbance_unseats_the_incumbent(old, new, winner):
    assert search(candidate("old", *old), [candidate("new", *new)], operator.eq).winner == winner


def test_a_challenger_that_breaks_the_device_ends_the_search_and_nothing_is_remembered(tmp_path):
    with pytest.raises(RuntimeError):
        incumbent, challenger = Candidate("old", lambda: 1, fail), Candidate("new", fail, fail)
        choose(CachingTuner(tmp_path, "card"), incumbent, [challenger])
    assert not list(tmp_path.glob("*.json"))


def test_a_winner_is_remembered_by_card_subject_and_candidates(tmp_path):
    assert choose(CachingTuner(tmp_path, "card")) == "new"
    assert choose(CachingTuner(tmp_path, "card"), *UNTIMED) == "new"
    slow = candidate("new", 20)
    assert choose(CachingTuner(tmp_path, "another card"), OLD, [slow]) == "old"
    assert choose(CachingTuner(tmp_path, "card"), OLD, [slow], "another job") == "old"
    assert choose(CachingTuner(tmp_path, "card"), OLD, [slow, candidate("newer", 8)]) == "newer"


def test_a_remembered_winner_must_still_agree(tmp_path):
    choose(CachingTuner(tmp_path, "card"))
    assert choose(CachingTuner(tmp_path, "card"), OLD, [candidate("new", 5, result=2)]) == "old"


@pytest.mark.parametrize("content", [b"", b'{"win', b"\xff\xfe\x00", b"[]", b'{"winner": "gone"}'])
def test_a_corrupt_record_is_replaced(tmp_path, content):
    choose(CachingTuner(tmp_path, "card"))
    (record,) = tmp_path.glob("*.json")
    record.write_bytes(content)
    assert choose(CachingTuner(tmp_path, "card")) == "new"
    assert json.loads(record.read_text())["winner"] == "new"


def test_a_folder_that_cannot_be_written_costs_one_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    tuner = CachingTuner(tmp_path / "file" / "folder", "card")
    assert [choose(tuner, subject=subject) for subject in "ab"] == ["new", "new"]
    assert caplog.text.count("will be tuned again") == 1


def test_of_two_workers_that_start_together_the_second_takes_the_first_ones_winner(
    tmp_path, monkeypatch
):
    searching, waiting = Event(), Event()
    monkeypatch.setattr(tuners.time, "sleep", lambda _: waiting.set())

    def result():
        searching.set()
        return waiting.wait(60)

    with ThreadPoolExecutor(1) as pool:
        slow_build = Candidate("new", result, lambda: 5)
        first = pool.submit(choose, CachingTuner(tmp_path, "card"), OLD, [slow_build])
        assert searching.wait(60)
        assert choose(CachingTuner(tmp_path, "card"), *UNTIMED) == first.result() == "new"


def test_a_worker_that_never_gives_up_its_turn_delays_another_by_the_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(tuners.time, "sleep", lambda _: None)
    with (tmp_path / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        tuner = CachingTuner(tmp_path, "card", budget_s=5, clock=count().__next__)
        assert choose(tuner, *UNTIMED) == "old"
        assert choose(tuner, required=True) == "new"


def test_a_search_that_the_budget_cuts_short_is_made_again_at_the_next_start(tmp_path):
    now_s = 0

    def build():
        nonlocal now_s
        now_s += 61
        return 1

    challengers = [Candidate("new", build, lambda: 5), candidate("best", 1)]
    tuner = CachingTuner(tmp_path, "card", clock=lambda: now_s)
    assert choose(tuner, OLD, challengers) == "new"
    assert choose(tuner, *UNTIMED, subject="the next job") == "old"
    assert choose(CachingTuner(tmp_path, "card"), OLD, challengers) == "best"


def test_a_required_challenger_that_loses_gets_another_chance(tmp_path):
    tuner = CachingTuner(tmp_path, "card")
    assert choose(tuner, OLD, [candidate("new", 20)], required=True) == "old"
    assert choose(tuner, required=True) == "new"


def test_without_tuning_no_candidate_runs():
    never = Candidate("old", unexpected, unexpected), [Candidate("new", unexpected, unexpected)]
    assert choose(Untuned(), *never) == "old"
    assert choose(Untuned(keeps_incumbents=False), *never) == "new"
