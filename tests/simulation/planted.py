"""Bugs that the simulator must catch. Each takes pytest's monkeypatch and plants itself."""

import math

from kvrelay.decode.intake import Intake
from kvrelay.frontend.dispatch import routing
from kvrelay.frontend.dispatch.dispatcher import Dispatcher
from kvrelay.frontend.dispatch.request import Room
from kvrelay.kv.pool import root_key
from kvrelay.prefill.role import PrefillRole
from kvrelay.protocol.handoff import TRANSITIONS, Event, State
from kvrelay.protocol.messages import Abort
from kvrelay.scheduling import sequence
from kvrelay.scheduling.scheduler import Scheduler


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
            intake._engine.scheduler._publish(room.sequence)


def an_abort_frees_the_sources_of_a_write(patch):
    @_wrap(patch, PrefillRole, "end")
    def _(original, role, room_id, failure=None):
        if room := role._rooms.get(room_id):
            while room.in_flight:
                role._engine.scheduler.pool.release(room.in_flight.popitem()[1].sources)
        original(role, room_id, failure)


def blocks_are_freed_under_a_step_planned_ahead(patch):
    @_wrap(patch, Scheduler, "remove")
    def _(original, scheduler, leaving):
        original(scheduler, leaving)
        if len(scheduler._flights) == 2:
            first, second = scheduler._flights
            first.pinned.extend(second.pinned)
            second.pinned.clear()


def a_fork_does_not_copy_the_prompts_tail(patch):
    @_wrap(patch, Scheduler, "fork")
    def _(original, scheduler, parent, first_tokens):
        children = original(scheduler, parent, first_tokens)
        while scheduler._copies:
            scheduler.pool.release(scheduler._copies.pop())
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
}
"""Each bug, and what the simulator should say of it."""
