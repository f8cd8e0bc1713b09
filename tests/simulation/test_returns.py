"""Conversations under faults, in which decode returns blocks to prefill."""

import logging
from collections import Counter

import pytest

from tests.simulation.planted_returns import RETURN_BUGS
from tests.simulation.turns import simulate_turns
from tests.simulation.violation import Violation
from tests.support.tiers import exhaustive

SEEDS = 80
COSTLY = (
    "a_return_is_granted_while_the_host_tier_copies",
    "a_closed_return_keeps_what_it_has_not_written",
    "a_return_that_wrote_nothing_is_cached",
    "a_prompt_waits_for_a_lost_message",
    "a_settlement_forgets_its_writes",
    "a_link_that_we_closed_counts_as_drained",
)
"""Each takes seconds to show."""


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.CRITICAL, "kvrelay")


def test_every_promise_holds_in_conversations():
    tally = Counter()
    for seed in range(SEEDS):
        try:
            tally += simulate_turns(seed)
        except Exception as error:
            error.add_note(f"replay: python -m tests.simulation --turns --seeds 1 --start {seed}")
            raise
    outcomes = ("returned", "declined", "lost", "aborted")
    wanted = ("turns that had to be cached", *(f"returns: {each}" for each in outcomes))
    assert [name for name in wanted if not tally[name]] == []


@pytest.mark.parametrize(
    "plant",
    [exhaustive(plant) if plant.__name__ in COSTLY else plant for plant in RETURN_BUGS],
    ids=lambda plant: plant.__name__,
)
def test_a_planted_bug_is_caught(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(Violation, match=RETURN_BUGS[plant]):
        for seed in range(3000):
            simulate_turns(seed)
