"""How many drafts each stream gets in a step.

Drafts lengthen the step for everyone in it. So they are chosen to maximize the product of the
streams' speeds: a stream gets a row only if it expects to gain a larger share of its speed than all
the streams together lose of theirs. A lone stream drafts freely, and a full batch hardly at all.
"""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(slots=True)
class Bid:
    """One stream's wish for draft rows."""

    chances: Iterator[float]
    """For each row, that it yields a token. They never rise."""
    row_cost: float
    """As a share of a plain step's time."""
    rows: int = 0
    """How many it has won."""
    tokens: float = 1.0
    """How many the step is expected to give it with those."""


def share_out(bids: list[Bid], sequences: int, room: int, time: float) -> float:
    """Give the bids up to `room` rows, the most useful first, in a step of this many `sequences`.

    `time` is the step's without those rows, as a multiple of a plain step's. Return it with them.
    """
    queue: list[tuple[float, int, float]] = []

    def offer(index: int) -> None:
        bid = bids[index]
        if chance := next(bid.chances, 0.0):
            heapq.heappush(queue, (-chance / bid.tokens / bid.row_cost, index, chance))

    for index in range(len(bids)):
        offer(index)
    while queue and room > 0:
        _, index, chance = heapq.heappop(queue)
        bid = bids[index]
        if math.log1p(chance / bid.tokens) > sequences * math.log1p(bid.row_cost / time):
            bid.rows, bid.tokens = bid.rows + 1, bid.tokens + chance
            room, time = room - 1, time + bid.row_cost
            offer(index)
    return time


def benefit(bids: list[Bid], sequences: int, time: float) -> float:
    """The log of the factor by which the product of the speeds grows. Above 0, drafting pays."""
    return sum(math.log(bid.tokens) for bid in bids) - sequences * math.log(time)
