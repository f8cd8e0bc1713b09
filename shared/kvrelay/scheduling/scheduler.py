"""Continuous batching over a paged pool: which tokens go into the next step.

Streams (sequences that are generating) come first, one token each. Prompts share the rest of a step
in the order of a FairQueue, in which a prompt costs its uncached tokens. Drafts get what is left.

A stream that needs a block when none is free preempts another, which is later recomputed. So does a
newcomer, if another holds far more than it asks for: seats.py says who. A sequence gets all the
blocks that its known tokens need on admission, so one that only prefills is never preempted.

Two steps can be in flight, so that the device never waits for the host. The second is planned
before the first one's tokens are known. If one of those ends its sequence, the second step's row
is wasted.
"""

from collections.abc import Iterator, Sized
from dataclasses import dataclass
from itertools import accumulate, chain

from kvrelay.kv.footprint import Footprint
from kvrelay.kv.pool import BlockPool
from kvrelay.kv.tier import HostTier
from kvrelay.protocol.messages import Work
from kvrelay.scheduling.blocks import BlockManager
from kvrelay.scheduling.draft_rows import DraftRows
from kvrelay.scheduling.drafting import Drafting, Speculation
from kvrelay.scheduling.flights import Flights
from kvrelay.scheduling.seats import Seats
from kvrelay.scheduling.sequence import Sequence
from kvrelay.scheduling.shares import FairQueue, Ledger, Place, Urgency
from kvrelay.scheduling.step import Chunk, ChunkResult, Step
from kvrelay.scheduling.step_costs import StepCosts


@dataclass(frozen=True, slots=True)
class Limits:
    max_seqs: int
    """The seats in the batch: the most sequences in a step."""
    max_step_tokens: int
    max_prompt_tokens: int
    """What prompts and drafts may add to a step of streams. It bounds the streams' pause."""
    long_rope_after: int | None = None
    """A LongRoPE model rotates every key of a longer sequence differently. So a sequence that
    grows past this length is computed again, as after a preemption."""
    slow_steps: bool = False
    """Whether a step takes far longer than planning it, as on a CPU. None is then planned ahead
    while streams are joining, which would keep them waiting for one more."""
    speculation: Speculation = "off"
    always_drafts: bool = False


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        footprint: Footprint,
        limits: Limits,
        *,
        prompts_ahead: bool = False,
        host_blocks: int = 0,
    ) -> None:
        """With `prompts_ahead`, a step of prompts alone may also be planned behind another."""
        self.pool = pool
        self.footprint = footprint
        self.block_size = footprint.block_size
        self.tier = HostTier(pool, host_blocks, footprint)
        self._blocks = BlockManager(pool, footprint, self.tier)
        self._limits = limits
        self.max_seqs = min(limits.max_seqs, limits.max_step_tokens)
        self.max_prompt_tokens = min(limits.max_prompt_tokens, limits.max_step_tokens)
        self._prompts_ahead = prompts_ahead
        self.streams_joining = False
        """Handoffs are about to add streams, which must not find a long step in their way."""
        self.seats = Seats(self.max_seqs)
        self.waiting: FairQueue[Sequence] = FairQueue()
        """Sequences with no blocks."""
        self.resuming: set[Sequence] = set()
        """Those of them that were preempted."""
        self.running = self.seats.running
        """Sequences with blocks, oldest first."""
        self.copying: dict[Sequence, None] = {}
        """Those that have blocks and a seat, but run only once the host tier's copies end."""
        self._places: dict[Sequence, Place] = {}
        """Where admitted sequences stood in `waiting`, which still orders their chunks."""
        self._parked: Ledger[Sequence] = Ledger()
        """The blocks of computed prompts that wait for another worker."""
        self.preemptions = 0
        self.work = Work()
        rows = DraftRows(pool, footprint, self._blocks, spares_cache=host_blocks > 0)
        costs = StepCosts(slow_steps=limits.slow_steps, ignored=limits.always_drafts)
        self._drafting = Drafting(limits.speculation, rows, self.work, costs)
        self._flights = Flights(pool, footprint, self._blocks, self._drafting, self.work)
        self._refused: Sequence | None = None
        """The last that could not be admitted, for want of blocks or seats."""
        self._claims: dict[Sequence, int] = {}
        """Those that have just found too few blocks free, and how many each needs."""

    @property
    def busy(self) -> bool:
        return bool(self._flights)

    @property
    def blocker(self) -> Sequence | None:
        """The next in line, if it waits for blocks or a seat. Newer ones must leave those to it."""
        first = self.waiting.first()
        return first if first and (first.prompt_done or first is self._refused) else None

    def queued_tokens(self) -> int:
        return sum(each.remaining for each in self.prompts() if each.remaining > 1)

    def prompts(self) -> Iterator[Sequence]:
        """The sequences, waiting or running, that have more to compute than one new token."""
        running = (each for each in self.running if each.remaining > 1 or not each.prompt_done)
        return chain(running, self.copying, self.waiting)

    def cached_tokens(self, sequence: Sequence) -> int:
        """What a sequence would reuse if it were admitted now."""
        self._choose_rope(sequence)
        return self._blocks.cached_tokens(sequence)

    def add(self, sequence: Sequence) -> None:
        sequence.cached_tokens = self.cached_tokens(sequence)
        self.waiting.add(sequence, sequence.share, sequence.urgency, sequence.backlog)
        # A prompt with little to compute is loaded during the steps in flight, to be in the next.
        short = sequence.backlog <= self._limits.max_step_tokens
        if short and self._blocks.hits_host_tier(sequence):
            next_in_line = next(self.seats.contenders(self.waiting, self._has_parked_enough), None)
            if next_in_line is sequence:
                self._start(sequence)

    def awaits_copies(self, sequence: Sequence) -> bool:
        """Whether the blocks that `reserve` gave it must still be left to the host tier."""
        return self._blocks.awaits_copies(sequence)

    def finish_copy(self, index: int) -> None:
        self.tier.finish(index)
        self._blocks.end_waits()

    def park(self, sequence: Sequence) -> None:
        """Stop running a sequence, which keeps its blocks."""
        self.seats.leave(sequence)
        self._parked.hold(sequence, sequence.share, len(sequence.held()))

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence, wherever it is, and let go of its blocks."""
        self.seats.leave(sequence)
        self.waiting.discard(sequence)
        self.resuming.discard(sequence)
        self._parked.release(sequence)
        self._places.pop(sequence, None)
        self._claims.pop(sequence, None)
        self.copying.pop(sequence, None)
        self._blocks.abandon_wait(sequence)
        self._flights.let_go(sequence, sequence.held())
        sequence.blocks, sequence.states = [], []

    def reserve(self, sequence: Sequence, forks: int, streams: int, *, receives: bool) -> bool:
        """Give a sequence its blocks and seats, if blocks stay free for `streams` to grow."""
        self._choose_rope(sequence)
        spare = min(streams, self.max_seqs) * self.footprint.groups
        if needed := self._blocks.reserve(sequence, forks, spare, receives=receives):
            self._claims[sequence] = needed
            return False
        self._claims.pop(sequence, None)
        self.seats.held.hold(sequence, sequence.share, max(1, forks))
        return True

    def fork(self, parent: Sequence, first_tokens: dict[int, int]) -> list[Sequence]:
        """Run each choice on from a prompt whose KV is complete, and remove the parent."""
        parent.computed = len(parent.tokens)
        self._flights.publish(parent)
        children = []
        for choice, token in first_tokens.items():
            child = Sequence(parent.submit, (choice,))
            child.append(token)
            child.keys = parent.keys[:]
            child.computed = child.planned = parent.computed
            child.prompt_done = True
            child.long_rope, child.valid_length = parent.long_rope, parent.valid_length
            self.seats.held.hold(child, child.share, 1)
            self.seats.start(child)
            children.append(child)
        self._blocks.fork(parent, children)
        self.remove(parent)
        return children

    def schedule(self) -> tuple[Step | None, list[Sequence]]:
        """Plan a step, if one can be planned now, and say which sequences it admitted."""
        if self._limits.long_rope_after:
            for sequence in [each for each in self.running if len(each.tokens) > each.valid_length]:
                self._preempt(sequence)
        before, admitted = self.preemptions, []
        if not self._flights:
            self._grow()
            admitted = self._settle_claims()
        elif not self._prepare_to_plan_ahead():
            return None, []
        admitted += self._run_copied()
        preempted = self.preemptions > before and bool(self.running)
        plan: dict[Sequence, Chunk] = {}
        prompts, in_flight = [], self._flights.oldest.index_of if self._flights else {}
        for sequence in self.seats.in_next_step():
            unplanned = len(sequence.tokens) - sequence.planned
            if unplanned > 1:
                prompts.append(sequence)
            elif unplanned:
                plan[sequence] = sequence.plan(1)
            elif sequence.can_plan_ahead:
                plan[sequence] = sequence.plan_ahead(in_flight[sequence])
        admitted += self._plan_prompts(plan, prompts, admitting=not preempted)
        self.seats.rotate()
        # These join a full batch, and take their turns from the next step on.
        while not preempted and len(self.running) >= self.max_seqs and (joining := self._admit()):
            admitted.append(joining)
        admitted = [each for each in admitted if each not in self.copying]
        return self._flights.launch(plan, self._draft_room(plan)), admitted

    def complete(
        self, results: list[ChunkResult], now_s: float = 0.0
    ) -> list[tuple[Sequence, ChunkResult]]:
        """Account for the oldest step. Return the results of the sequences still wanted."""
        return self._flights.complete(results, self.running, now_s)

    def _draft_room(self, sequences: Sized) -> int:
        return min(self.max_prompt_tokens, self._limits.max_step_tokens - len(sequences))

    def _choose_rope(self, sequence: Sequence) -> None:
        if self._limits.long_rope_after:
            sequence.choose_rope(self._limits.long_rope_after)

    def _plan_prompts(
        self, plan: dict[Sequence, Chunk], begun: list[Sequence], *, admitting: bool
    ) -> list[Sequence]:
        """Fill a step with prompts, begun or waiting, in order. Return those that this admits."""
        budget = self._limits.max_step_tokens - len(plan)
        first = self.waiting.first()
        if plan or self.streams_joining or (first and first.prompt_done):
            budget = min(budget, self.max_prompt_tokens)
        admitted = []
        while budget > 0:
            rival = min(begun, key=self._turn, default=None)
            # Admitting no sooner than a step has room lets a prompt reuse the one before it.
            if admitting and len(self.running) < self.max_seqs and (sequence := self._admit(rival)):
                if sequence in self.copying:
                    continue
                admitted.append(sequence)
            elif sequence := rival:  # Begun prompts go on, as their end is what frees blocks.
                begun.remove(sequence)
            else:
                break
            chunk = plan[sequence] = sequence.plan(budget)
            budget -= len(chunk.tokens)
            self.waiting.charge(sequence.share, len(chunk.tokens))
        return admitted

    def _turn(self, sequence: Sequence) -> tuple[float, str, Place]:
        place = self._places.get(sequence) or self.waiting.place_of(sequence)
        return self.waiting.turn(sequence.share, place)

    def _grow(self) -> None:
        """Add a row for each sequence of the next step that has filled its last."""
        before, groups = self.preemptions, self.footprint.groups
        for sequence in list(self.seats.in_next_step()):
            while (
                len(sequence.tokens) > len(sequence.blocks) // groups * self.block_size
                and sequence in self.running
            ):
                if self.pool.free >= groups:
                    self._blocks.grow(sequence)
                else:
                    self._preempt(self.seats.victim())
        if self.preemptions > before:
            self._grow()  # Others may have taken the victims' turns.

    def _preempt(self, sequence: Sequence) -> None:
        """Take its blocks, and queue it to be computed again."""
        self.remove(sequence)
        self.preemptions += 1
        self.resuming.add(sequence)
        self.waiting.add(sequence, sequence.share, Urgency.BEGUN)

    def _has_a_just_claim(self) -> bool:
        """Whether a stream must give way, which it can only once no step is in flight."""
        if not any(self.seats.victim_for(*claim) for claim in self._claims.items()):
            self._claims.clear()
        return bool(self._claims)

    def _settle_claims(self) -> list[Sequence]:
        """Preempt for the newcomers that are owed blocks. Return those that this admits."""
        claims, self._claims, admitted = self._claims, {}, []
        for newcomer, needed in claims.items():
            before = self.preemptions
            while self.pool.free < needed and (victim := self.seats.victim_for(newcomer, needed)):
                self._preempt(victim)
            if self.preemptions > before:
                # At once, or a victim would take the blocks back. An offer gets them from its role.
                if newcomer in self.waiting and self._start(newcomer):
                    admitted.append(newcomer)
                self._grow()
        return admitted

    def _prepare_to_plan_ahead(self) -> bool:
        """False if the next step must wait for those in flight."""
        if len(self._flights) > 1 or self._has_a_just_claim():
            return False
        if self.streams_joining and self._limits.slow_steps:
            return False
        flight = self._flights.oldest
        if self._drafting.must_wait(
            flight.step, flight.index_of, self._draft_room(flight.index_of)
        ):
            return False
        return self._grow_ahead() or self._fills_a_step_ahead()

    def _grow_ahead(self) -> bool:
        """Find blocks for a step behind the one in flight. False if that step should wait.

        It waits if it would need a preemption, or would advance no stream.
        """
        if not any(sequence.can_plan_ahead for sequence in self.seats.in_next_step()):
            return False
        size, groups = self.block_size, self.footprint.groups
        short = [
            sequence
            for sequence in self.seats.in_next_step()
            if (spare := len(sequence.blocks) // groups * size - len(sequence.tokens)) <= 0
            and (spare < 0 or sequence.can_plan_ahead)
        ]
        if len(short) * groups > self.pool.free:
            return False
        for sequence in short:
            self._blocks.grow(sequence)
        return True

    def _fills_a_step_ahead(self) -> bool:
        """Whether prompts alone fill the next step. If not, planning it later may fill it more."""
        if not self._prompts_ahead:
            return False
        totals = accumulate(sequence.backlog for sequence in self.prompts())
        return any(total >= self._limits.max_step_tokens for total in totals)

    def _gains_by_waiting(self, sequence: Sequence) -> bool:
        """Whether the step in flight completes the first block that the cache lacks for it."""
        size = self.block_size
        index = self.cached_tokens(sequence) // size
        return index < sequence.reusable_tokens // size and any(
            other.computed // size <= index < min(other.planned, len(other.tokens)) // size
            and other.block_keys(index + 1, size)[index] == sequence.keys[index]
            for other in self._flights.oldest.index_of
        )

    def _admit(self, rival: Sequence | None = None) -> Sequence | None:
        """Start the first in line that can have a seat and blocks, unless `rival` is before it."""
        if (first := self.waiting.first()) is None:
            return None
        for sequence in self.seats.contenders(self.waiting, self._has_parked_enough):
            if rival and self._turn(rival) < self._turn(sequence):
                return None
            if self.copying and self._a_step_is_copying_before(sequence):
                return None
            if self._prompts_ahead and self._flights and self._gains_by_waiting(sequence):
                return None
            if self._start(sequence):
                return sequence
            self._refused = first
        self._refused = first
        return None

    def _a_step_is_copying_before(self, sequence: Sequence) -> bool:
        """Prompts that wait for copies take no room in a step, yet must not let all others in."""
        turn = self._turn(sequence)
        tokens = sum(each.backlog for each in self.copying if self._turn(each) < turn)
        return tokens >= self._limits.max_step_tokens

    def _run_copied(self) -> list[Sequence]:
        copied = [each for each in self.copying if not self.awaits_copies(each)]
        for sequence in copied:
            del self.copying[sequence]
            self.seats.start(sequence)
        return copied

    def _has_parked_enough(self, sequence: Sequence) -> bool:
        """Prompts that wait for decode must not fill the pool, since nothing can evict them."""
        return not self._parked.leaves_room(sequence.share, self.pool.free)

    def _start(self, sequence: Sequence) -> bool:
        # Each stream may need a new block at any step, so that many stay free.
        growing = sum(other.prompt_done for other in self.running)
        forks = len(sequence.choices) * sequence.forks
        if not self.reserve(sequence, forks, growing, receives=False):
            return False
        self._places[sequence] = self.waiting.place_of(sequence)
        self.waiting.discard(sequence)
        self.resuming.discard(sequence)
        if self.awaits_copies(sequence):
            self.copying[sequence] = None
        else:
            self.seats.start(sequence)
        self.work.prompt_tokens += len(sequence.tokens)
        self.work.cached_tokens += sequence.computed
        return True
