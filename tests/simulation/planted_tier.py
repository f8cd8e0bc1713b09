"""Bugs of the host tier that the simulator must catch: see planted.py."""

from kvrelay.decode.intake import Intake
from kvrelay.kv.tier import HostTier
from kvrelay.scheduling import sequence
from kvrelay.scheduling.blocks import BlockManager
from kvrelay.scheduling.scheduler import Scheduler
from tests.simulation.planted import _WRONG_ANSWER, _wrap


def a_block_is_reused_while_its_store_is_queued(patch):
    @_wrap(patch, HostTier, "acquire")
    def _(original, tier, keys, fresh):
        acquired = original(tier, keys, fresh)
        return acquired if keys else acquired._replace(after=None)


def a_grant_does_not_wait_for_its_copies(patch):
    @_wrap(patch, Intake, "_announce")
    def _(original, intake, room):
        original(intake, room)
        if intake._withheld.pop(room.id, None):
            intake._engine.outbox.send(room.prefill, room.grant)


def a_block_is_cached_before_its_load_ends(patch):
    @_wrap(patch, HostTier, "acquire")
    def _(original, tier, keys, fresh):
        acquired = original(tier, keys, fresh)
        for key, block in tier._arriving.items():
            tier._pool.publish(block, key)
        return acquired


def a_state_is_copied_before_its_load_ends(patch):
    @_wrap(patch, BlockManager, "reserve")
    def _(original, manager, waiting, *args, **options):
        needed = original(manager, waiting, *args, **options)
        if wait := manager._waits.get(waiting):
            manager.copies += wait.copies
            wait.copies.clear()
        return needed


def an_abort_counts_a_copy_as_ended(patch):
    @_wrap(patch, Scheduler, "remove")
    def _(original, scheduler, leaving):
        waited = scheduler.awaits_copies(leaving)
        original(scheduler, leaving)
        while waited and scheduler.tier.busy:
            scheduler.finish_copy(scheduler.tier._in_flight[0].copy.index)

    @_wrap(patch, HostTier, "finish")
    def _(original, tier, index):
        if not tier.has_ended(index):
            original(tier, index)


def a_store_overwrites_a_slot_that_is_yet_to_be_loaded(patch):
    @_wrap(patch, HostTier, "_start")
    def _(original, tier, evicted, loads, loaded_keys):
        sources = [slot for slot, _ in loads]
        tier.slots.release(sources)
        stores = original(tier, evicted, loads, loaded_keys)
        tier.slots.retain(sources)
        return stores


def a_hit_in_the_tier_crosses_salts(patch):
    """The pool's keys are right, but a slot answers to the same tokens under any salt."""
    unsalted = {}

    @_wrap(patch, sequence, "block_key")
    def _(original, parent, tokens):
        key = original(parent, tokens)
        unsalted[key] = original(unsalted.get(parent, b""), tokens)
        return key

    @_wrap(patch, HostTier, "match")
    def _(original, tier, keys):
        keys, slots = list(keys), tier.slots
        alike = {unsalted[key]: key for key in slots.keys if key in unsalted}
        for key in keys:
            other = alike.pop(unsalted.get(key), None)
            if other and key not in slots.keys and not slots.references[slot := slots.find(other)]:
                slots._block_of[key], slots._key_of[slot] = slots._block_of.pop(other), key
        return original(tier, keys)


def a_loaded_slot_is_never_let_go(patch):
    @_wrap(patch, HostTier, "finish")
    def _(original, tier, index):
        tier.slots.retain([slot for slot, _ in tier._in_flight[0].copy.loads])
        original(tier, index)


_TOO_SOON = f"while a copy uses it|{_WRONG_ANSWER}"
TIER_BUGS = {
    a_block_is_reused_while_its_store_is_queued: _TOO_SOON,
    a_grant_does_not_wait_for_its_copies: _TOO_SOON,
    a_block_is_cached_before_its_load_ends: _TOO_SOON,
    a_state_is_copied_before_its_load_ends: _TOO_SOON,
    an_abort_counts_a_copy_as_ended: _TOO_SOON,
    a_store_overwrites_a_slot_that_is_yet_to_be_loaded: _WRONG_ANSWER,
    a_hit_in_the_tier_crosses_salts: _WRONG_ANSWER,
    a_loaded_slot_is_never_let_go: "held slots",
}
"""Each bug, and what the simulator should say of it."""
