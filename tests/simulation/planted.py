"""Bugs that the simulator must catch. Each takes pytest's monkeypatch and plants itself."""

import math

from msgspec.structs import replace

from kvrelay.decode.intake import Intake
from kvrelay.frontend.dispatch import routing
from kvrelay.frontend.dispatch.dispatcher import Dispatcher
from kvrelay.frontend.dispatch.request import Room
from kvrelay.kv.footprint import Footprint
from kvrelay.kv.pool import root_key
from kvrelay.prefill.role import PrefillRole
from kvrelay.protocol.handoff import TRANSITIONS, Event, State
from kvrelay.protocol.messages import Abort
from kvrelay.scheduling import blocks, sequence, splitting
from kvrelay.scheduling.blocks import BlockManager
from kvrelay.scheduling.flights import Flights
from kvrelay.scheduling.scheduler import Scheduler
from kvrelay.scheduling.seats import Seats
from kvrelay.scheduling.shares import FairQueue, Ledger
from kvrelay.scheduling.step import Save
from kvrelay.worker.core import WorkerCore


def _wrap(patch, owner, name):
    """Replace a method with the decorated function, which gets the original first."""
    original = getattr(owner, name)
    return lambda bug: patch.setattr(owner, name, lambda *a, **k: bug(original, *a, **k))


def quarantine_ends_on_a_timer(patch):
    since_s = {}

    @_wrap(patch, Intake, "repeat")
    def _(original, intake, now_s):
        original(intake, now_s)
        for room in list(intake._granted.values()):
            closed = room.state in (State.QUARANTINED, State.DRAINING)
            if closed and now_s - since_s.setdefault(room, now_s) > 1:
                intake._fire(room, Event.GONE)


def a_missed_heartbeat_counts_as_gone(patch):
    @_wrap(patch, Intake, "on_peer_lost")
    def _(original, intake, peer_id, reason, gone):
        original(intake, peer_id, reason, gone=True)


def an_abort_frees_granted_blocks(patch):
    patch.setitem(TRANSITIONS, (State.GRANTED, Event.END), State.RELEASED)


def quarantine_outlives_a_dead_sender(patch):
    # Deleting the row would put it back in another place, and so reorder the diagram.
    patch.setitem(TRANSITIONS, (State.QUARANTINED, Event.GONE), None)


def decode_starts_at_the_seal(patch):
    patch.setitem(TRANSITIONS, (State.GRANTED, Event.SEAL), State.DELIVERED)


def received_blocks_are_cached_before_the_seal(patch):
    @_wrap(patch, Intake, "_announce")
    def _(original, intake, room):
        original(intake, room)
        if room.state is State.GRANTED:
            room.sequence.computed = len(room.sequence.tokens)
            intake._engine.scheduler._flights.publish(room.sequence)


def an_abort_frees_the_sources_of_a_write(patch):
    forgotten = {}

    @_wrap(patch, PrefillRole, "end")
    def _(original, role, room_id, failure=None):
        if room := role._rooms.get(room_id):
            while room.in_flight:
                index, write = room.in_flight.popitem()
                forgotten[role, room_id, index] = write
                role._engine.scheduler.pool.release(write.sources)
        original(role, room_id, failure)

    # If others hold the same blocks, nothing shows, and the run has to go on.
    @_wrap(patch, PrefillRole, "on_transfer")
    def _(original, role, event, now_s):
        if write := forgotten.pop((role, event.room, event.index), None):
            role._pacer.on_end(write, now_s)
        else:
            original(role, event, now_s)


def blocks_are_freed_under_a_step_planned_ahead(patch):
    @_wrap(patch, Scheduler, "remove")
    def _(original, scheduler, leaving):
        original(scheduler, leaving)
        if len(scheduler._flights) == 2:
            first, second = scheduler._flights._queue
            first.pinned.extend(second.pinned)
            second.pinned.clear()


def a_fork_does_not_copy_the_prompts_tail(patch):
    @_wrap(patch, Scheduler, "fork")
    def _(original, scheduler, parent, first_tokens):
        children = original(scheduler, parent, first_tokens)
        while scheduler._blocks.copies:
            scheduler.pool.release(scheduler._blocks.copies.pop())
        return children


def prompts_fill_a_step_beside_streams(patch):
    @_wrap(patch, Scheduler, "_plan_prompts")
    def _(original, scheduler, plan, begun, admitting):
        prompts = {}
        admitted = original(scheduler, prompts, begun, admitting=admitting)
        plan |= prompts
        return admitted


def the_cache_ignores_the_salt(patch):
    patch.setattr(sequence, "root_key", lambda salt: b"")


def the_first_token_is_sent_twice(patch):
    @_wrap(patch, Room, "_accept_delta")
    def _(original, room, delta, now_s):
        if delta.position == 0 and delta.choice in room.choices:
            del room.subrequest.accepted[delta.choice][:1]
        return original(room, delta, now_s)


def a_lost_message_is_never_noticed(patch):
    patch.setattr(Dispatcher, "_reconcile", lambda *_: None)


def a_cancelled_choice_ends_its_whole_room(patch):
    patch.setattr(
        "kvrelay.frontend.dispatch.dispatcher.Abort", lambda room, choice=None: Abort(room)
    )


def routing_ignores_what_the_sampling_needs(patch):
    patch.setattr(routing.Requirements, "is_supported_by", lambda *_: True)


def any_decode_worker_is_given_a_prompt(patch):
    patch.setattr(routing, "_computes_prompts", lambda _: True)


def a_sequence_keeps_its_short_rope(patch):
    @_wrap(patch, sequence.Sequence, "choose_rope")
    def _(original, self, long_after):
        original(self, long_after)
        self.valid_length = math.inf


def short_and_long_ropes_share_blocks(patch):
    patch.setattr(sequence.Sequence, "_root_key", lambda self: root_key(self.submit.cache_salt))


def a_window_is_one_token_short(patch):
    @_wrap(patch, Footprint, "first_read")
    def _(original, footprint, position):
        return original(footprint, position + 1)


def a_window_never_slides(patch):
    @_wrap(patch, BlockManager, "_slide")
    def _(original, manager, sliding):
        return [] if sliding.prompt_done else original(manager, sliding)


def a_window_is_freed_under_a_step(patch):
    patch.setattr(Flights, "publish", lambda self, s: self._pool.release(self._blocks.publish(s)))


def groups_share_their_keys(patch):
    patch.setattr(blocks, "part_key", lambda key, part: key)


def a_state_is_updated_in_place(patch):
    @_wrap(patch, Flights, "_with_state")
    def _(original, flights, stepping, chunk, pinned):
        chunk = original(flights, stepping, chunk, pinned)
        stepping.states[:2] = stepping.states[1::-1]
        return replace(chunk, saves=(*chunk.saves[:-1], Save(chunk.saves[-1].length, chunk.state)))


def the_state_before_the_last_chunk_is_sent(patch):
    @_wrap(patch, PrefillRole, "_on_grant")
    def _(original, role, room, grant):
        if room.prompt_result:
            room.sequence.states.reverse()
        return original(role, room, grant)


def a_fork_does_not_copy_the_state(patch):
    @_wrap(patch, BlockManager, "fork")
    def _(original, manager, parent, children):
        original(manager, parent, children)
        for pair in [pair for pair in manager.copies if pair[0] in parent.state]:
            manager.copies.remove(pair)
            manager._pool.release(pair)


def a_hit_needs_no_saved_state(patch):
    @_wrap(patch, BlockManager, "_find")
    def _(original, manager, seeking, receives):
        hit = original(manager, seeking, receives=receives)
        return hit if manager._sliding else hit._replace(rows=hit.seen_rows)


def a_state_is_cached_as_of_the_chunks_end(patch):
    @_wrap(patch, BlockManager, "publish_saves")
    def _(original, manager, saving, chunk):
        end = saving.computed // manager._size * manager._size
        original(manager, saving, replace(chunk, saves=[Save(end, s.blocks) for s in chunk.saves]))


def a_chunks_second_half_reads_the_state_before_the_first(patch):
    @_wrap(patch, splitting, "_Splitter")
    def _(original, run, copy, least_tokens):
        return original(run, list, least_tokens)


def a_chunks_second_half_scores_from_its_start(patch):
    @_wrap(patch, splitting, "_halve_tokens")
    def _(original, chunk):
        first, second = original(chunk)
        return first, replace(second, scored=chunk.scored[: len(second.scored)])


def lack_of_memory_is_the_requests_fault(patch):
    @_wrap(patch, WorkerCore, "finish_step")
    def _(original, core, results, now_s):
        original(core, [replace(result, retry=False) for result in results], now_s)


def a_full_batch_admits_nobody(patch):
    patch.setattr(Ledger, "has_room", lambda self, _, amount, most: self.total + amount <= most)


def the_oldest_sequences_keep_their_seats(patch):
    patch.setattr(Seats, "in_next_step", lambda self: list(self.running)[: self._count])


def waiting_prompts_fill_prefills_pool(patch):
    patch.setattr(Scheduler, "_has_parked_enough", lambda *_: False)


def each_prompt_counts_as_a_request(patch):
    @_wrap(patch, Room, "to_submit")
    def _(original, room):
        return replace(original(room), share=None)


def weights_are_ignored(patch):
    @_wrap(patch, FairQueue, "charge")
    def _(original, queue, share, amount):
        original(queue, replace(share, weight=1), amount)


def the_first_token_does_not_wait_for_a_seat(patch):
    @_wrap(patch, PrefillRole, "on_result")
    def _(original, role, computed, result):
        room = role._rooms[computed.submit.room]
        original(role, computed, result)
        if room.prompt_result and room.state is State.OFFERED:
            role._engine.outbox.report(role._engine.owners[room.id], room.prompt_result)


CROWD_BUGS = {
    a_full_batch_admits_nobody: "starves",
    the_oldest_sequences_keep_their_seats: "starves",
    waiting_prompts_fill_prefills_pool: "starves beside",
    each_prompt_counts_as_a_request: "starves",
    weights_are_ignored: "for their weights",
    the_first_token_does_not_wait_for_a_seat: "paused after",
}
_WRONG_ANSWER = "wrong KV|a token that was not due"
BUGS = {
    quarantine_ends_on_a_timer: "a write landed in block",
    a_missed_heartbeat_counts_as_gone: "a write landed in block",
    an_abort_frees_granted_blocks: "a write landed in block",
    quarantine_outlives_a_dead_sender: "never came to rest",
    decode_starts_at_the_seal: "a write landed in block|wrong KV",
    received_blocks_are_cached_before_the_seal: "which is shared|wrong KV",
    an_abort_frees_the_sources_of_a_write: "free while a write reads it",
    blocks_are_freed_under_a_step_planned_ahead: "free while a step uses it",
    a_fork_does_not_copy_the_prompts_tail: "wrong KV",
    prompts_fill_a_step_beside_streams: "streams waited for",
    the_cache_ignores_the_salt: "wrong KV",
    the_first_token_is_sent_twice: "a token that was not due",
    a_lost_message_is_never_noticed: "never came to rest",
    a_cancelled_choice_ends_its_whole_room: "attempts were spent|failed on attempt",
    routing_ignores_what_the_sampling_needs: "needs grammar",
    any_decode_worker_is_given_a_prompt: "needs local_prefill",
    a_sequence_keeps_its_short_rope: "a token that was not due",
    short_and_long_ropes_share_blocks: "wrong KV",
    a_window_is_one_token_short: "has no block",
    a_window_never_slides: "behind the window is held",
    a_window_is_freed_under_a_step: "free while a step uses it",
    groups_share_their_keys: _WRONG_ANSWER,
    a_state_is_updated_in_place: _WRONG_ANSWER,
    the_state_before_the_last_chunk_is_sent: _WRONG_ANSWER,
    a_fork_does_not_copy_the_state: _WRONG_ANSWER,
    a_hit_needs_no_saved_state: _WRONG_ANSWER,
    a_state_is_cached_as_of_the_chunks_end: _WRONG_ANSWER,
    a_chunks_second_half_reads_the_state_before_the_first: _WRONG_ANSWER,
    a_chunks_second_half_scores_from_its_start: "wrong prompt scores",
    lack_of_memory_is_the_requests_fault: "got the error: .*out of memory",
}
"""Each bug, and what the simulator should say of it."""
