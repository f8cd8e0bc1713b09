"""The real scheduler, block pool, handoff and dispatcher, under faults that a seed decides."""

import logging
import os
import subprocess
import sys
from collections import Counter
from typing import get_args

import pytest

from kvrelay.frontend.dispatch.routing import Path
from kvrelay.protocol.handoff import TRANSITIONS
from tests.simulation.churn import simulate_churn
from tests.simulation.crowd import simulate_crowd
from tests.simulation.planted import BUGS, CROWD_BUGS
from tests.simulation.planted_drafts import DRAFT_BUGS
from tests.simulation.planted_tier import TIER_BUGS
from tests.simulation.violation import Violation
from tests.simulation.world import simulate
from tests.support.tiers import exhaustive

SEEDS = 1000
CROWD_SEEDS = 60


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.CRITICAL, "kvrelay")


class _Recorded(dict):
    def __init__(self, table):
        super().__init__(table)
        self.used = set()

    def get(self, key):
        self.used.add(key)
        return super().get(key)


def test_every_promise_holds_and_every_transition_is_taken(monkeypatch):
    table, tally = _Recorded(TRANSITIONS), Counter()
    monkeypatch.setattr("kvrelay.prefill.role.TRANSITIONS", table)
    monkeypatch.setattr("kvrelay.decode.intake.TRANSITIONS", table)
    for seed in range(SEEDS):
        try:
            tally += simulate(seed)
        except Exception as error:
            error.add_note(f"replay: python -m tests.simulation --seeds 1 --start {seed} --verbose")
            raise
    assert TRANSITIONS.keys() - table.used == set()
    faults = ("kill", "freeze", "partition", "drain", "stall", "reset")
    rare = (
        "blocks landed from the dead",
        "preemptions",
        "steps planned ahead on prefill",
        "steps planned ahead on decode",
        "prompts with several choices computed on decode",
        "hits on a saved state",
        "hits past a window",
        "steps run in parts",
        "chunks given up for lack of memory",
        "chunks planned behind one that was given up",
        "blocks loaded from the host tier",
        "chunks of a prompt that outruns its blocks",
        *(
            f"drafts {kind}: {outcome}"
            for kind in (
                "of the lookup",
                "of a grammar",
                "of a model",
                "with a state",
                "with a window",
            )
            for outcome in ("accepted", "rejected")
        ),
        "paths: rerouted",
        "rooms on workers that lack a capability",
        "requests: missing_capability",
        *(f"rooms taken back from the path {path}" for path in get_args(Path)),
        *(f"faults: {kind}" for kind in faults),
    )
    assert [name for name in rare if not tally[name]] == []


def test_a_seed_replays_in_another_process():
    def report(hash_seed):
        command = [sys.executable, "-m", "tests.simulation", "--seeds", "30"]
        env = os.environ | {"PYTHONHASHSEED": hash_seed}
        lines = subprocess.check_output(command, env=env, text=True).splitlines()
        return lines[:-1]  # The last gives the time taken.

    first = report("1")
    assert any(line.endswith("events") for line in first)
    assert first == report("2")


@pytest.mark.parametrize("plant", BUGS, ids=lambda plant: plant.__name__)
def test_a_planted_bug_is_caught(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(Violation, match=BUGS[plant]):
        for seed in range(SEEDS):
            simulate(seed)


@pytest.mark.parametrize("seeds", [20, exhaustive(500)])
def test_every_promise_holds_while_prompts_churn_through_the_host_tier(seeds):
    tally = sum(map(simulate_churn, range(seeds)), Counter())
    wanted = ("blocks loaded from the host tier", "hits on a saved state", "hits past a window")
    assert [name for name in (*wanted, "preemptions") if not tally[name]] == []


@pytest.mark.parametrize("plant", TIER_BUGS, ids=lambda plant: plant.__name__)
def test_a_planted_bug_of_the_host_tier_is_caught(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(Violation, match=TIER_BUGS[plant]):
        for seed in range(SEEDS):
            simulate_churn(seed)


@pytest.mark.parametrize("plant", DRAFT_BUGS, ids=lambda plant: plant.__name__)
def test_a_planted_bug_in_drafts_is_caught(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(Violation, match=DRAFT_BUGS[plant]):
        for seed in range(SEEDS):
            simulate(seed)


def test_nobody_starves_in_a_crowd():
    tally = sum(map(simulate_crowd, range(CROWD_SEEDS)), Counter())
    wanted = ("crowds: neighbour", "crowds: rivals", "crowds: queue", "preemptions")
    assert [name for name in wanted if not tally[name]] == []


@pytest.mark.parametrize("plant", CROWD_BUGS, ids=lambda plant: plant.__name__)
def test_a_planted_unfairness_is_caught(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(Violation, match=CROWD_BUGS[plant]):
        for seed in range(2 * CROWD_SEEDS):
            simulate_crowd(seed)
