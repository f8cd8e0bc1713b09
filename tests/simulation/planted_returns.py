"""Bugs in returns that the simulator must catch, as in planted.py."""

from kvrelay.decode.returns import ReturnSender
from kvrelay.frontend.dispatch import routing
from kvrelay.kv.stretch import Stretch
from kvrelay.prefill.returns import ReturnIntake
from kvrelay.protocol.actions import Gone
from kvrelay.protocol.capabilities import RETURNS
from kvrelay.protocol.handoff import Event, State
from kvrelay.worker.core import WorkerCore
from tests.simulation.planted import _wrap


def a_late_return_frees_its_targets(patch):
    @_wrap(patch, ReturnIntake, "_give_up")
    def _(original, intake, own, outcome):
        original(intake, own, outcome)
        intake._fire(own, Event.GONE)


def a_link_that_we_closed_counts_as_drained(patch):
    @_wrap(patch, WorkerCore, "on_mover")
    def _(original, core, event, now_s):
        original(core, Gone(event.peer_id) if isinstance(event, Gone) else event, now_s)


def returned_blocks_are_cached_at_the_grant(patch):
    @_wrap(patch, ReturnIntake, "_grant")
    def _(original, intake, own):
        original(intake, own)
        for key, block in own.targets.items():
            intake._pool.publish(block, key)


def a_return_is_granted_while_the_host_tier_copies(patch):
    @_wrap(patch, ReturnIntake, "_announce")
    def _(original, intake, own):
        own.copy = None
        original(intake, own)


def a_closed_return_keeps_what_it_has_not_written(patch):
    @_wrap(patch, ReturnSender, "_fire")
    def _(original, sender, own, event):
        if event is Event.END:
            own.unwritten = []
        original(sender, own, event)


def a_return_that_wrote_nothing_is_cached(patch):
    @_wrap(patch, ReturnIntake, "_finish")
    def _(original, intake, own):
        own.state = State.DELIVERED
        original(intake, own)


def a_close_frees_the_sources_of_a_return(patch):
    @_wrap(patch, ReturnSender, "_forget_if_idle")
    def _(original, sender, own):
        while own.state is State.SETTLED and own.in_flight:
            sender._pool.release(own.in_flight.popitem()[1].sources)
        original(sender, own)


def a_settlement_forgets_its_writes(patch):
    @_wrap(patch, ReturnSender, "_announce")
    def _(original, sender, own):
        own.writes *= own.state is not State.SETTLED
        original(sender, own)


def a_prompt_waits_for_a_lost_message(patch):
    patch.setattr(ReturnIntake, "repeat", lambda *_: None)


def the_state_is_not_returned(patch):
    patch.setattr(Stretch, "_state_keys", lambda *_: iter(()))


def a_returned_window_is_one_row_short(patch):
    @_wrap(patch, Stretch, "_firsts")
    def _(original, stretch, end):
        return original(stretch, end + 1)


def any_worker_is_asked_for_a_return(patch):
    @_wrap(patch, routing, "_through")
    def _(original, prefill, decode, roster, needs):
        prefill.capabilities |= {RETURNS}
        for worker in roster.pool("decode"):
            worker.capabilities |= {RETURNS}
        return original(prefill, decode, roster, needs)


RETURN_BUGS = {
    a_late_return_frees_its_targets: "a write landed in block",
    a_link_that_we_closed_counts_as_drained: "a write landed in block",
    returned_blocks_are_cached_at_the_grant: "which is shared|wrong KV",
    a_return_is_granted_while_the_host_tier_copies: "a write landed in block",
    a_closed_return_keeps_what_it_has_not_written: "not conserved",
    a_return_that_wrote_nothing_is_cached: "wrong KV",
    a_close_frees_the_sources_of_a_return: "free while a write reads it",
    a_settlement_forgets_its_writes: "a write landed in block",
    a_prompt_waits_for_a_lost_message: "never came to rest",
    the_state_is_not_returned: "tokens cached",
    a_returned_window_is_one_row_short: "tokens cached",
    any_worker_is_asked_for_a_return: "needs returns",
}
