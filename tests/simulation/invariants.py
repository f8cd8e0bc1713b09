"""What must hold of a worker or a dispatcher. Only this file looks at their private tables."""

from kvrelay.kv.footprint import NO_BLOCK
from kvrelay.prefill.role import PrefillRole
from kvrelay.protocol.capabilities import GRAMMAR, LOCAL_PREFILL, RETURNS
from tests.simulation.violation import Violation


def check_blocks(core, steps, writes):
    """Each reference has a holder, and nothing that a step or a write is using is free."""
    pool = core.scheduler.pool
    counts = [0] * pool.total
    for blocks in _holdings(core):
        for block in blocks:
            counts[block] += 1
    if counts != pool.references:
        raise Violation(f"blocks are not conserved: {pool.references} counted, {counts} held")
    if counts.count(0) != pool.free:
        raise Violation(f"blocks are not conserved: {pool.free} are free, and {counts} held")
    for step in steps:
        for blocks in [*map(_blocks_of, step.chunks), *step.copies]:
            for block in blocks:
                if block != NO_BLOCK and not counts[block]:
                    raise Violation(f"block {block} is free while a step uses it")
    for write in writes:
        for block in write.sources:
            if not counts[block]:
                raise Violation(f"block {block} is free while a write reads it")


def _blocks_of(chunk):
    return [*chunk.blocks, *chunk.state, *(block for save in chunk.saves for block in save.blocks)]


def _holdings(core):
    scheduler, role = core.scheduler, core._role
    held = [*(flight.pinned for flight in scheduler._flights._queue), *scheduler._blocks.copies]
    held += [sequence.held() for sequence in scheduler.copying]
    held += [pair for wait in scheduler._blocks._waits.values() for pair in wait.copies]
    for copy, _ in scheduler.tier._in_flight:
        held += [[block for block, _ in copy.stores], [block for _, block in copy.loads]]
    if isinstance(role, PrefillRole):
        for room in role._rooms.values():
            held.append(room.sequence.held())
            held += [write.sources for write in room.in_flight.values()]
        held += [[*own.kept, *own.targets.values()] for own in role._returns._returns.values()]
    else:
        held += [own.held() for own in role._returns._returns.values()]
        held += [sequence.held() for sequence in scheduler.running]
        held += [room.sequence.held() for room in role._intake._granted.values()]
    return held


def check_pause(core, step):
    """Beside a stream, prompts get no more of a step than their budget."""
    (flight,) = (flight for flight in core.scheduler._flights._queue if flight.step is step)
    sizes = {each: len(step.chunks[index].tokens) for each, index in flight.index_of.items()}
    if len(sizes) > core.scheduler.max_seqs:
        raise Violation(f"a step has {len(sizes)} sequences")
    chunks = zip(sizes, step.chunks, strict=True)
    streaming = any(
        each.prompt_done and chunk.start >= len(each.tokens) - 1 for each, chunk in chunks
    )
    prompt_tokens = sum(size for size in sizes.values() if size > 1)
    if streaming and prompt_tokens > core.scheduler.max_prompt_tokens:
        raise Violation(f"streams waited for {prompt_tokens} prompt tokens")


def check_windows(core):
    """A sliding group holds nothing that lies more than two blocks behind its window."""
    footprint = core.scheduler.footprint
    for sequence in core.scheduler.running if footprint.groups > 1 else ():
        position = sequence.computed - 2 * footprint.block_size
        for group, first in enumerate(footprint.first_read(position)):
            if set(sequence.blocks[group :: footprint.groups][:first]) - {NO_BLOCK}:
                raise Violation(f"a block behind the window is held, at {sequence.computed} tokens")


def check_capable(info, submit):
    """A worker that lists its capabilities is sent no room that needs another."""
    needs = {GRAMMAR: submit.sampling.grammar, LOCAL_PREFILL: submit.prefill is None}
    for name, needed in needs.items():
        if needed and info.capabilities is not None and name not in info.capabilities:
            raise Violation(f"{info.peer.id} got a room that needs {name}, which it lacks")


def check_can_return(info):
    if RETURNS not in (info.capabilities or ()):
        raise Violation(f"{info.peer.id} got a message that needs {RETURNS}, which it lacks")


def check_granted(core, room_id, block):
    """A write may land only in a block that its room, and nothing else, still holds."""
    if isinstance(core._role, PrefillRole):
        own = core._role._returns._returns.get(room_id)
        granted = own.targets.values() if own else ()
    else:
        room = core._role._intake._granted.get(room_id)
        granted = room.sequence.held() if room else ()
    if block not in granted:
        raise Violation(f"a write landed in block {block}, which its room does not hold")
    if core.scheduler.pool.references[block] != 1:
        raise Violation(f"a write landed in block {block}, which is shared")


def quarantined_rooms(core):
    rooms = core._role._rooms if isinstance(core._role, PrefillRole) else core._role._intake._rooms
    return rooms.keys() - core._owners.keys()


def worker_leftovers(core, live_ids):
    """The names of whatever an idle worker should not have. Tombstones may stay."""
    scheduler, role, pool = core.scheduler, core._role, core.scheduler.pool
    owners = [core, scheduler, scheduler._flights, scheduler._blocks, scheduler.tier, role]
    owners += [] if isinstance(role, PrefillRole) else [role._intake, role._intake._waiting]
    seats = scheduler.seats
    owners += [scheduler.waiting, scheduler._parked, seats, seats.held, seats._turns]
    found = _filled_tables(owners, but=("_frontends_heard_s", "_sliding", "_served"))
    found += _filled_tables([role._returns], but=("_tombstones",))
    known = [*core._peers._contacts, *(frontend.id for frontend in core._frontends_heard_s)]
    known += [frontend.id for frontend in core._prefix_feed._unread]
    found += [f"a link to {peer_id}" for peer_id in known if peer_id not in live_ids]
    if pool.free != pool.total:
        found.append("held blocks")
    elif pool.cached != len(pool._key_of) or pool.cached != len(pool._block_of):
        found.append("a wrong count of cached blocks")
    if scheduler.tier.usage().held:
        found.append("held slots")
    return found


def dispatcher_leftovers(dispatcher, live_ids):
    workers = dispatcher.roster.workers.values()
    admission, retries = dispatcher.admission, dispatcher._retries
    owners = [dispatcher, admission, dispatcher._placement, retries, *workers]
    pacing = dispatcher._placement.pacing
    owners += [admission._pending, admission._unread, pacing, pacing._unconfirmed, pacing._queued]
    found = _filled_tables(owners, but=("retry_counts", "path_counts", "accounts"))
    found += [f"an entry for {worker.id}" for worker in workers if worker.id not in live_ids]
    found += [f"{worker.id} as {worker.state}" for worker in workers if worker.state != "ready"]
    charged = any(worker.prompt_tokens.total or worker.choices.total for worker in workers)
    if admission.pending or admission.unread or charged:
        found.append("load")
    if retries.on_probation:
        found.append("a request on probation")
    return found


def _filled_tables(owners, but):
    """Found by inspection, so that a table which is added later is checked too."""
    return [
        f"{type(owner).__name__}.{name}"
        for owner in owners
        for name in getattr(owner, "__slots__", None) or vars(owner)
        if hasattr(value := getattr(owner, name), "clear") and value and name not in but
    ]
