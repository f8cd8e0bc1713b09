"""Decides the pools' sizes. Pure: heartbeats and the time go in, sizes and reasons come out.

A pool grows as soon as its load calls for it, and shrinks only to the most that it has had a use
for during `ScalingPolicy.patience_s`.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay.operator.demand import Demand, decode_demand, prefill_demand
from kvrelay.operator.meter import Meter
from kvrelay.operator.policy import ScalingPolicy, Sizes
from kvrelay.protocol.messages import RoleName, Status, takes_work

STALE_S = 15.0
"""After this long without a full set of heartbeats, what was measured before is dropped."""
_TREND_WINDOWS = 5
"""How many windows of load are remembered, to find a trend in."""
_SHRINK_BACKOFF = 5
"""A pool that had to grow again soon after it shrank waits this many times longer to shrink."""


@dataclass(frozen=True, slots=True)
class Decision:
    size: int
    needed: int | None
    """What the load calls for, whatever the limits. None if the data is stale."""
    reason: str


class Planner:
    def __init__(self, policy: ScalingPolicy) -> None:
        self._policy = policy
        self._heard_s = -math.inf
        self._data_problem: str | None = None
        self._sizes: Sizes = {}
        self._resized_s = dict.fromkeys(policy.bounds, -math.inf)
        self._shrunk_s = dict(self._resized_s)
        self._kept_until_s = dict(self._resized_s)
        self._forget(-math.inf)

    def observe(self, now_s: float, statuses: Sequence[Status], silent: int = 0) -> None:
        """Call about once a second, with fresh heartbeats and the count of workers with none."""
        pools = {role: [s for s in statuses if s.info.role == role] for role in self._meters}
        serving = {status.info.role for status in statuses if takes_work(status.state)}
        empty = [role for role in pools if role not in serving]
        if silent:
            self._data_problem = f"{silent} of the registered workers did not answer"
        elif empty:
            self._data_problem = f"no {empty[0]} worker is ready"
        else:
            if now_s - self._heard_s > STALE_S:
                self._forget(now_s)
                self._heard_s = now_s
            for role, pool in pools.items():
                self._meters[role].add(pool, now_s - self._heard_s)
            self._heard_s, self._data_problem = now_s, None

    def plan(self, now_s: float, sizes: Sizes) -> dict[RoleName, Decision]:
        """`sizes` are what the pools are set to, with the workers that are still starting."""
        policy = self._policy
        for role, size in sizes.items():
            # A size that someone else has set also gets time to show its effect.
            if size != self._sizes.get(role, size):
                self._resized_s[role] = now_s
                if size < self._sizes[role]:
                    self._shrunk_s[role] = now_s
                elif now_s - self._shrunk_s[role] < policy.patience_s:
                    self._kept_until_s[role] = now_s + _SHRINK_BACKOFF * policy.patience_s
        self._sizes = dict(sizes)

        if problem := self._staleness(now_s):
            ideals = {role: Decision(sizes[role], None, f"holding: {problem}") for role in sizes}
        else:
            prefill = self._meters["prefill"].read(policy.window_s)
            decode = self._meters["decode"].read(policy.window_s)
            demands: dict[RoleName, Demand] = {
                "prefill": prefill_demand(prefill, policy),
                "decode": decode_demand(decode, policy),
            }
            ideals = {role: self._ideal(role, demands[role], now_s) for role in sizes}
        return self._fit_budget({role: self._bound(role, ideals[role]) for role in sizes}, now_s)

    def _forget(self, now_s: float) -> None:
        roles, memory_s = self._policy.bounds, _TREND_WINDOWS * self._policy.window_s
        self._meters = {role: Meter(memory_s) for role in roles}
        self._useful: dict[RoleName, deque[tuple[float, int]]] = {role: deque() for role in roles}
        """Recent (time, `Demand.useful`) for each pool."""
        self._measuring_since_s = now_s

    def _staleness(self, now_s: float) -> str | None:
        """Why the measurements cannot be trusted now, if they cannot."""
        if self._data_problem:
            return self._data_problem
        if now_s - self._heard_s > STALE_S:
            return "no worker has been heard lately"
        if self._heard_s - self._measuring_since_s < self._policy.window_s / 4:
            return "the load has not been measured for long enough"
        return None

    def _ideal(self, role: RoleName, demand: Demand, now_s: float) -> Decision:
        """The size for a pool's demand, before limits: grow at once, and shrink with patience."""
        size, history, patience_s = self._sizes[role], self._useful[role], self._policy.patience_s
        history.append((now_s, demand.useful))
        while history[0][0] < now_s - patience_s:
            history.popleft()
        useful = max(count for _, count in history)
        reason = f"{demand.reason}; that needs {demand.needed}"
        if demand.needed >= size:
            return Decision(demand.needed, demand.needed, reason)
        if (left_s := self._kept_until_s[role] - now_s) > 0:
            reason += f"; the last shrink was undone, so none for {left_s:.0f} s"
            return Decision(size, demand.needed, reason)
        if useful < size and self._settled(role, now_s):
            reason += f", and at most {useful} were of use in the last {patience_s:g} s"
            return Decision(useful, demand.needed, reason)
        if size > self._policy.bounds[role].least:
            reason += f"; a worker goes once it has been spare for {patience_s:g} s"
        return Decision(size, demand.needed, reason)

    def _settled(self, role: RoleName, now_s: float) -> bool:
        since_s = max(self._resized_s[role], self._measuring_since_s)
        return now_s - since_s >= self._policy.patience_s

    def _bound(self, role: RoleName, ideal: Decision) -> Decision:
        """Apply --min and --max, even with no data: a pool of no workers would never give any."""
        bounds = self._policy.bounds[role]
        if ideal.size < bounds.least:
            return _limited(ideal, bounds.least, f"--min-{role} is {bounds.least}")
        if ideal.size > bounds.most:
            return _limited(ideal, bounds.most, f"--max-{role} is {bounds.most}")
        return ideal

    def _fit_budget(
        self, ideals: dict[RoleName, Decision], now_s: float
    ) -> dict[RoleName, Decision]:
        """Share the GPU budget out, one worker at a time, to the pool that is furthest short."""
        policy = self._policy
        wanted = {role: ideal.size for role, ideal in ideals.items()}
        if policy.affords(wanted):
            return ideals
        least = {role: bounds.least for role, bounds in policy.bounds.items()}
        # GPUs move between the pools only when both have had time to show the last move's effect.
        movable = all(self._settled(role, now_s) for role in wanted)
        kept = {role: max(least[role], min(wanted[role], self._sizes[role])) for role in wanted}
        sizes = least if movable or not policy.affords(kept) else kept
        # The peak of recent demand is steadier than its latest value.
        peaks = {
            role: max((count for _, count in history), default=wanted[role]) or 1
            for role, history in self._useful.items()
        }
        while short := [
            role
            for role, size in sizes.items()
            if size < wanted[role] and policy.affords(sizes | {role: size + 1})
        ]:
            # Growing counts as one worker more than keeping, so that a near tie moves nothing.
            role = min(short, key=lambda r: (sizes[r] + (sizes[r] >= self._sizes[r])) / peaks[r])
            sizes[role] += 1
        limit = f"--gpu-budget is {policy.gpu_budget}"
        return {
            role: ideal if sizes[role] == ideal.size else _limited(ideal, sizes[role], limit)
            for role, ideal in ideals.items()
        }


def _limited(ideal: Decision, size: int, limit: str) -> Decision:
    return Decision(size, ideal.needed, f"{ideal.reason}; {limit}")
