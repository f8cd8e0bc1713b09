"""Who gets a seat in a worker's batch, who is in the next step, and who gives way.

A request gets in while a seat is free, or while it holds less than its fair share of them. Then
there can be more sequences than a step has rows, and they take turns, again by fair shares. So a
newcomer need not wait for another's answers to end, and those slow down but do not stop.

A stream that resumes from a lost worker or frontend gets in regardless, since its client waits in
the middle of an answer.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from kvrelay.scheduling.sequence import Sequence
from kvrelay.scheduling.shares import FairQueue, Ledger, Urgency


class Seats:
    def __init__(self, count: int) -> None:
        self._count = count
        self.held: Ledger[Sequence] = Ledger()
        """By running sequences, and by prompts whose KV is on its way: one for each choice."""
        self.running: dict[Sequence, None] = {}
        """Oldest first. Each is in `_turns` or in `_chosen`."""
        self._turns: FairQueue[Sequence] = FairQueue()
        self._chosen: dict[Sequence, None] = {}

    def start(self, sequence: Sequence) -> None:
        """Run a sequence that holds a seat."""
        self.running[sequence] = None
        self._turns.add(sequence, sequence.share, Urgency.BEGUN)

    def leave(self, sequence: Sequence) -> None:
        self.held.release(sequence)
        self.running.pop(sequence, None)
        self._chosen.pop(sequence, None)
        self._turns.discard(sequence)

    def in_next_step(self) -> Iterable[Sequence]:
        """The same until `rotate`, but for those that leave and their replacements."""
        if len(self.running) <= self._count:
            return self.running
        while len(self._chosen) < self._count and (sequence := self._turns.first()):
            self._turns.charge(sequence.share, 1)
            self._turns.discard(sequence)
            self._chosen[sequence] = None
        return self._chosen

    def rotate(self) -> None:
        """A step has been planned, and its sequences go to the back."""
        for sequence in self._chosen:
            self._turns.add(sequence, sequence.share, Urgency.BEGUN)
        self._chosen.clear()

    def contenders(
        self,
        queue: FairQueue[Sequence],
        passes: Callable[[Sequence], bool],
        blocker: Sequence | None = None,
    ) -> Iterator[Sequence]:
        """Those that may have a seat, in order. Ask for the next only if the last found no blocks.

        That one is then the `blocker`: the blocks that come free are for it, and only a request
        that holds fewer seats may go ahead. A sequence that `passes` holds up nobody.
        """
        for line in queue.lines():
            for sequence in line:
                if passes(sequence):
                    continue
                share = sequence.share
                unblocked = blocker is None or self.held.outranks(share, blocker.share, 0)
                seated = sequence.submit.generated or self.held.has_room(share, 1, self._count)
                if unblocked and seated:
                    yield sequence
                    blocker = sequence
                if not self.held.of_request(share):
                    break  # None behind it holds less.

    def victim(self) -> Sequence:
        """To preempt for a stream's next block: the youngest of those that hold most."""
        return max(
            self._all_but_the_oldest() or self.running,
            key=lambda sequence: self.held.excess(sequence.share),
        )

    def victim_for(self, newcomer: Sequence, blocks: int) -> Sequence | None:
        """A stream whose holder has more seats and more blocks than a newcomer's would have."""
        share, seats = newcomer.share, len(newcomer.choices)
        streams = [
            sequence
            for sequence in self._all_but_the_oldest()
            if sequence.prompt_done and self.held.outranks(share, sequence.share, seats)
        ]
        memory: Ledger[Sequence] = Ledger()
        for sequence in self.running if streams else ():
            memory.hold(sequence, sequence.share, len(sequence.blocks))
        return next(
            (s for s in streams if memory.outranks(share, s.share, blocks + len(s.blocks))), None
        )

    def _all_but_the_oldest(self) -> list[Sequence]:
        """Youngest first. The oldest always advances, so a full pool cannot deadlock."""
        return list(islice(reversed(self.running), max(0, len(self.running) - 1)))
