"""Background responses keep their events under faults, and bugs in a takeover are caught."""

import logging
from collections import Counter

import pytest
from msgspec.structs import replace

from kvrelay.frontend.stored import run
from kvrelay.frontend.stored.keeper import Keeper
from kvrelay.state.responses import MemoryTable
from tests.simulation.planted import _wrap
from tests.simulation.takeover import Response, simulate_takeovers
from tests.simulation.violation import Violation

SEEDS = 150


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.CRITICAL, "kvrelay")


def test_every_client_gets_its_events_once_and_unchanged():
    tally = Counter()
    for seed in range(SEEDS):
        try:
            tally += simulate_takeovers(seed)
        except Exception as error:
            error.add_note(
                f"replay: python -m tests.simulation --takeovers --seeds 1 --start {seed}"
            )
            raise
    faults = ("kill", "freeze", "drain", "outage", "wipe", "leave", "cancel", "delete")
    rare = (
        "takeovers in mid-answer",
        "writes of a former holder",
        *(f"exchanges {mishap}" for mishap in ("lost", "unanswered", "late")),
        *(f"responses: {ending}" for ending in ("done", "aborted", "deleted")),
        *(f"under a response: {kind}" for kind in faults),
    )
    assert [name for name in rare if not tally[name]] == []


def readers_see_lines_that_the_table_lacks(patch):
    @_wrap(patch, Response, "read")
    def _(original, response, copy):
        pending = copy.lease.pending if copy.lease else b""
        original(response, type(copy)(copy.name, copy.data + pending, loss=copy.loss))


def the_table_takes_a_former_holders_write(patch):
    @_wrap(patch, MemoryTable, "_write")
    def _(original, table, write, now_s):
        lease = table.leases.get(write.name)
        return original(table, replace(write, ticket=lease.ticket) if lease else write, now_s)


def a_repeated_write_is_added_again(patch):
    @_wrap(patch, MemoryTable, "_write")
    def _(original, table, write, now_s):
        size = len(table.logs.get(write.name, b""))
        if 0 < write.at < size:
            outcome, _ = original(table, replace(write, at=size, ending_at=None), now_s)
            return outcome, write.at + len(write.data)
        return original(table, write, now_s)


def a_takeover_starts_from_the_prompt(patch):
    patch.setattr(run, "replace", lambda prompt, resume: prompt)


def a_takeover_forgets_the_last_token(patch):
    patch.setattr(run, "Resume", lambda tokens, weights, new=run.Resume: new(tokens[:-1], weights))


def an_emptied_table_is_not_filled_again(patch):
    @_wrap(patch, Keeper, "_on_written")
    def _(original, keeper, lease, outcome, size, epoch):
        original(keeper, lease, "gone" if outcome == "behind" else outcome, size, epoch)


def a_deleted_response_is_written_again(patch):
    @_wrap(patch, Keeper, "_write")
    def _(original, keeper, *arguments):
        return replace(original(keeper, *arguments), epoch="")


BUGS = {
    readers_see_lines_that_the_table_lacks: "events that differ",
    the_table_takes_a_former_holders_write: "events that differ|not due|damaged",
    a_repeated_write_is_added_again: "events that differ|not due",
    a_takeover_starts_from_the_prompt: "not due",
    a_takeover_forgets_the_last_token: "not due",
    an_emptied_table_is_not_filled_again: "was lost",
    a_deleted_response_is_written_again: "came back",
}


@pytest.mark.parametrize("plant", BUGS, ids=lambda plant: plant.__name__)
def test_a_planted_bug_is_caught(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(Violation, match=BUGS[plant]):
        for seed in range(5 * SEEDS):
            simulate_takeovers(seed)
