"""Fair shares: among tenants by their weights, and within a tenant equally among its requests.

A request counts once, however many prompts and choices it has. A `Ledger` shares out what is held,
such as seats, and a `FairQueue` what is taken in turns, such as the tokens of a step. Neither keeps
anything back from a client that is alone. Frontends and workers both use them.
"""

import itertools
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Generic, NamedTuple, TypeVar

from kvrelay.protocol.messages import Share

T = TypeVar("T", bound=Hashable)

PATIENCE = 2
"""An item can be overtaken until its tenant has been served this many times the item's cost."""


@dataclass(slots=True)
class _Holdings:
    """Those of one tenant."""

    weight: float
    total: int = 0
    by_request: dict[str, int] = field(default_factory=dict)


class Ledger(Generic[T]):
    """How much of one thing each tenant and each request holds, through items of type T."""

    def __init__(self) -> None:
        self.total = 0
        self._items: dict[T, tuple[Share, int]] = {}
        self._tenants: dict[str, _Holdings] = {}

    def hold(self, item: T, share: Share, amount: int) -> None:
        """The item must hold nothing yet, and the amount be positive."""
        self._items[item] = share, amount
        self._change(share, amount)

    def release(self, item: T) -> None:
        """Whatever it holds, if anything."""
        if held := self._items.pop(item, None):
            self._change(held[0], -held[1])

    def of_tenant(self, share: Share) -> int:
        own = self._tenants.get(share.tenant)
        return own.total if own else 0

    def of_request(self, share: Share) -> int:
        own = self._tenants.get(share.tenant)
        return own.by_request.get(share.request, 0) if own else 0

    def has_room(self, share: Share, amount: int, capacity: int) -> bool:
        """Whether this much more would fit, if nobody held more than the request then would.

        So the total may pass the capacity, by what others hold beyond their shares.
        """
        if self.total + amount <= capacity:
            return True
        wanted, own = self.of_request(share) + amount, self._tenants.get(share.tenant)
        siblings = own.by_request.values() if own else ()
        level = amount + sum(held if held < wanted else wanted for held in siblings)
        others = (
            min(other.total, max(1, int(level * other.weight / share.weight)))
            for other in self._tenants.values()
            if other is not own
        )
        return level + sum(others) <= capacity

    def leaves_room(self, share: Share, free: int) -> bool:
        """Whether a request may take more of what cannot be overbooked or taken back.

        Its limit shrinks with what is free, so a newcomer always finds some. Alone, a request gets
        a fifth and a tenant three quarters. That suits a queue, which gains nothing by being full.
        """
        request, tenant = self.of_request(share), self.of_tenant(share)
        return max(4 * request, tenant) <= free if request else tenant <= 3 * free

    def outranks(self, share: Share, other: Share, amount: int) -> bool:
        """Whether the first would, with this much more, still hold less than the other."""
        if share.tenant != other.tenant:
            own = (self.of_tenant(share) + amount) / share.weight
            return own < self.of_tenant(other) / other.weight
        as_urgent = share.priority <= other.priority
        return as_urgent and self.of_request(share) + amount < self.of_request(other)

    def excess(self, share: Share) -> tuple[float, int, int]:
        """Highest for the request that should be the first to give something up."""
        return self.of_tenant(share) / share.weight, share.priority, self.of_request(share)

    def _change(self, share: Share, amount: int) -> None:
        own = self._tenants.setdefault(share.tenant, _Holdings(share.weight))
        self.total += amount
        own.total += amount
        if held := own.by_request.pop(share.request, 0) + amount:
            own.by_request[share.request] = held
        elif not own.total:
            del self._tenants[share.tenant]


class Urgency(IntEnum):
    BEGUN = 0
    """Its client is in the middle of an answer."""
    RETRY = 1
    NEW = 2


class Place(NamedTuple):
    """In a tenant's line. The lowest goes first, and no two are equal."""

    urgency: Urgency
    priority: int
    due: float
    arrival: int


_LaneKey = tuple[str, str, Urgency, str]


@dataclass(slots=True)
class _Lane(Generic[T]):
    """Items of one request, with their costs. Only the first has a place in its tenant's line."""

    key: _LaneKey
    share: Share
    costs: OrderedDict[T, int]
    place: Place = field(init=False)


class FairQueue(Generic[T]):
    """Items that wait for service.

    The tenant that has been served least, for its weight, goes first. One that wanted nothing for a
    while has saved nothing up. In a tenant's line a request has one item at a time, and its next
    joins as a new arrival. A cheap item overtakes a costly one, but not for ever.
    """

    def __init__(self) -> None:
        self._lanes: dict[_LaneKey, _Lane[T]] = {}
        self._lane_of: dict[T, _Lane[T]] = {}
        self._lines: dict[str, list[tuple[Place, T]]] = {}
        self._served: dict[str, float] = {}
        """For each tenant: its service over its weight."""
        self._clock = 0.0
        """That of the tenant which was last served, before it was."""
        self._arrivals = itertools.count()

    def __len__(self) -> int:
        return len(self._lane_of)

    def __iter__(self) -> Iterator[T]:
        """In no particular order."""
        return iter(self._lane_of)

    def __contains__(self, item: T) -> bool:
        return item in self._lane_of

    def add(self, item: T, share: Share, urgency: Urgency, cost: int = 0, source: str = "") -> None:
        """A request's items keep their order if they are of one urgency and one `source`."""
        key = share.tenant, share.request, urgency, source
        if lane := self._lanes.get(key):
            lane.costs[item] = cost
        else:
            lane = self._lanes[key] = _Lane(key, share, OrderedDict({item: cost}))
            self._line_up(lane)
        self._lane_of[item] = lane

    def discard(self, item: T) -> None:
        if (lane := self._lane_of.pop(item, None)) is None:
            return
        was_first, tenant = next(iter(lane.costs)) == item, lane.share.tenant
        del lane.costs[item]
        if not was_first:
            return
        line = self._lines[tenant]
        del line[bisect_left(line, (lane.place,))]
        if lane.costs:
            self._line_up(lane)
        else:
            del self._lanes[lane.key]
        if not line:
            del self._lines[tenant]

    def charge(self, share: Share, amount: int) -> None:
        """Count service. It may be for an item that has left the queue."""
        self._clock = self._service(share.tenant)
        self._served[share.tenant] = self._clock + amount / share.weight

    def first(self) -> T | None:
        return self._lines[min(self._lines, key=self._tenant_turn)][0][1] if self._lines else None

    def lines(self) -> Iterator[Iterator[T]]:
        """Each tenant's line, all in order. A change to the queue spoils the iterators."""
        for tenant in sorted(self._lines, key=self._tenant_turn):
            yield (item for _, item in self._lines[tenant])

    def place_of(self, item: T) -> Place:
        """Of an item that is in a line."""
        return self._lane_of[item].place

    def turn(self, share: Share, place: Place) -> tuple[float, str, Place]:
        """Orders the items of all tenants, also those that have left with their places."""
        return *self._tenant_turn(share.tenant), place

    def _service(self, tenant: str) -> float:
        return max(self._served.get(tenant, 0.0), self._clock)

    def _tenant_turn(self, tenant: str) -> tuple[float, str]:
        return self._service(tenant), tenant

    def _line_up(self, lane: _Lane[T]) -> None:
        share, urgency, (item, cost) = lane.share, lane.key[2], next(iter(lane.costs.items()))
        due = self._service(share.tenant) + PATIENCE * cost / share.weight
        priority = 0 if urgency is Urgency.BEGUN else share.priority
        lane.place = Place(urgency, priority, due, next(self._arrivals))
        insort(self._lines.setdefault(share.tenant, []), (lane.place, item))
