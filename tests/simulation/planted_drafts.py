"""Bugs in speculation that the simulator must catch. See planted.py."""

import math

from kvrelay.scheduling import draft_rows
from kvrelay.scheduling.draft_rows import DraftRows
from kvrelay.scheduling.drafting import Drafting
from kvrelay.scheduling.scheduler import Scheduler
from tests.simulation.planted import _WRONG_ANSWER, _wrap


def a_block_that_a_rejected_draft_fills_is_cached(patch):
    @_wrap(patch, DraftRows, "settle")
    def _(original, rows, sequence, chunk, result, pinned):
        settled = original(rows, sequence, chunk, result, pinned)
        if result.drafted >= len(result.drawn):
            sequence.tokens.append(result.drawn[-1].id)
            sequence.computed = len(sequence.tokens)
            pinned += rows._blocks.publish(sequence)
            sequence.tokens.pop()
        return settled


def the_state_stays_at_the_last_draft(patch):
    @_wrap(patch, DraftRows, "_keep_state")
    def _(original, rows, sequence, chunk, pinned):
        saves = original(rows, sequence, chunk, pinned)
        if (last := chunk.saves[-1].blocks) != sequence.state:
            pinned[:] = [*(block for block in pinned if block not in last), *sequence.state]
            sequence.states[0] = last
        return saves


def a_state_after_a_rejected_draft_is_cached(patch):
    @_wrap(patch, DraftRows, "_keep_state")
    def _(original, rows, sequence, chunk, pinned):
        *for_cache, own = original(rows, sequence, chunk, pinned)
        lengths = [save.length for save in chunk.saves]
        ahead = [s for s in chunk.saves if s.length > own.length and lengths.count(s.length) > 1]
        return (*for_cache, *ahead[:1], own)


def an_answer_runs_past_a_drafted_stop(patch):
    patch.setattr(draft_rows, "finish_reason", lambda *_: None)


def drafts_outgrow_the_short_rope(patch):
    @_wrap(patch, DraftRows, "most")
    def _(original, rows, sequence, streams):
        valid_length, sequence.valid_length = sequence.valid_length, math.inf
        most, sequence.valid_length = original(rows, sequence, streams), valid_length
        return most


def the_rows_of_rejected_drafts_leak(patch):
    @_wrap(patch, DraftRows, "settle")
    def _(original, rows, sequence, chunk, result, pinned):
        return original(rows, sequence, chunk, result, pinned if chunk.saves else [])


def a_step_is_planned_behind_drafts(patch):
    patch.setattr(Drafting, "must_wait", lambda *_: False)


def drafts_ignore_the_streams_pause(patch):
    patch.setattr(Scheduler, "_draft_room", lambda *_: 32)


DRAFT_BUGS = {
    a_block_that_a_rejected_draft_fills_is_cached: "cached with what a rejected draft wrote",
    the_state_stays_at_the_last_draft: _WRONG_ANSWER,
    a_state_after_a_rejected_draft_is_cached: "cached with what a rejected draft wrote",
    an_answer_runs_past_a_drafted_stop: "a token that was not due",
    drafts_outgrow_the_short_rope: "a token that was not due",
    the_rows_of_rejected_drafts_leak: "not conserved",
    a_step_is_planned_behind_drafts: "in flight with another",
    drafts_ignore_the_streams_pause: "streams waited for|overfill",
}
