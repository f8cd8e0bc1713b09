"""How many workers a pool's measured load calls for. Pure.

Each answer follows from the load alone, not from the pool's present size. So workers that are
still starting are never ordered twice.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from kvrelay.operator.meter import Reading, Usage
from kvrelay.operator.policy import ScalingPolicy

LATE_SHARE = 0.03
"""The share of prompts that may queue for too long."""
BURSTINESS = 2.0
"""Waits are this much longer than in an M/M/c queue: prompts come in bursts and vary in length."""
GAP_SHARE = 0.85
"""The mean step aims this far under the target, since workers are not loaded evenly."""
FILL = 0.7
"""The share of decode's KV pool, and of its batch, to use on average. The rest is headroom."""
HYSTERESIS = 1.1
"""A worker is spare only if the others could take this much more load."""
_NOISE = 1.1
"""A rise by less than this factor is not taken for a trend."""
_MAX_GROWTH = 1.5
"""A trend is followed no further than this. A jump from idle says little about what comes next."""
_MAX_UNMET = 4.0
"""The most that arrivals are taken to exceed departures by, as a factor."""
_FEW_ROOMS = 10
"""Added to the arrivals, so that a handful of new requests does not look like an overload."""


@dataclass(frozen=True, slots=True)
class Demand:
    needed: int
    """With fewer workers the target would be missed."""
    useful: int
    """Workers beyond these are spare. At least `needed`."""
    reason: str


def prefill_demand(pool: Reading, policy: ScalingPolicy) -> Demand:
    """Enough workers that few prompts queue for longer than the TTFT target leaves them."""
    recent = pool.recent
    if not recent.busy_s or not recent.computed_tokens:
        # One step can outlast the window, and is counted only when it ends.
        return _unmeasured(pool.workers if pool.queued_tokens else 0)
    tokens_per_s = recent.computed_tokens / recent.busy_s
    missed = 1 - recent.cached_tokens / recent.prompt_tokens if recent.prompt_tokens else 1
    # A queue at idle workers waits for decode's blocks, and more prefill would not shorten it.
    queued_token_s = missed / tokens_per_s * min(1.0, recent.busy_s / recent.worker_s) ** 2

    def offered(usage: Usage) -> float:
        return max(0.0, usage.busy_s + usage.queue_growth_tokens * queued_token_s) / usage.span_s

    load = offered(recent) * _trend(pool, offered, policy)
    prompt_s = offered(recent) * recent.span_s / recent.rooms if recent.rooms else recent.busy_s
    prompt_s = max(prompt_s, 1 / tokens_per_s)
    patience_s = max(policy.ttft_target_s - prompt_s, prompt_s / 2)
    backlog_s = pool.queued_tokens * queued_token_s
    catching_up = max(0.0, backlog_s - pool.workers * patience_s) / policy.patience_s

    def workers(factor: float) -> int:
        return _servers(load * factor + catching_up, patience_s / (prompt_s * BURSTINESS))

    reason = (
        f"prompts keep {load:.1f} workers busy at {tokens_per_s:,.0f} tokens/s each, "
        f"with {backlog_s:.1f} s of work queued"
    )
    if prompt_s > policy.ttft_target_s:
        reason += f"; a prompt alone takes {prompt_s:.2g} s, so no size meets the TTFT target"
    return Demand(workers(1), workers(HYSTERESIS), reason)


def decode_demand(pool: Reading, policy: ScalingPolicy) -> Demand:
    """Enough workers to keep steps under the token-gap target, with room in KV and in the batch.

    A step takes a fixed time plus a time for its rows. If rows take `load` seconds of each second,
    then on n workers a step takes fixed / (1 - load / n). Sequences stay, and so hold their
    blocks, for a time in proportion to that.
    """
    recent = pool.recent
    if not recent.steps or not recent.busy_s:
        return _unmeasured(pool.workers if recent.running_s else 0)
    step_s = recent.busy_s / recent.steps
    fixed_s = min(pool.empty_step_s or step_s / 2, step_s)
    running, kv_tokens = recent.running_s / recent.span_s, recent.kv_token_s / recent.span_s

    def rows(usage: Usage) -> float:
        return max(0.0, usage.busy_s - usage.steps * fixed_s) / usage.span_s

    growth = _unmet(recent) * _trend(pool, lambda usage: rows(usage) * _unmet(usage), policy)
    reachable = fixed_s < GAP_SHARE * policy.token_gap_target_s
    goal_s = max(GAP_SHARE * policy.token_gap_target_s, 1.25 * fixed_s)

    def workers(factor: float) -> dict[str, float]:
        load = rows(recent) * growth * factor
        stay = growth * factor * fixed_s / step_s / FILL
        return {
            "the token gap": min(load / (1 - fixed_s / goal_s), running * growth * factor),
            "KV headroom": load + stay * kv_tokens / pool.kv_tokens,
            "the batch limit": load + stay * running / (pool.max_running or math.inf),
        }

    limit, needed = max(workers(1).items(), key=lambda item: item[1])
    reason = (
        f"{running:.1f} sequences run and {recent.waiting_s / recent.span_s:.1f} wait, "
        f"a step takes {1000 * step_s:.1f} ms "
        f"and KV is {kv_tokens / (pool.kv_tokens * pool.workers):.0%} full; {limit} sets the size"
    )
    if not reachable:
        reason += f"; an empty step takes {1000 * fixed_s:.1f} ms, too near the target or over it"
    return Demand(math.ceil(needed), math.ceil(max(workers(HYSTERESIS).values())), reason)


def _unmet(usage: Usage) -> float:
    """Arrivals over departures. An overloaded pool shows only the work that it gets through."""
    arrived = usage.rooms + _FEW_ROOMS
    return arrived / max(arrived / _MAX_UNMET, arrived - usage.sequence_growth)


def _unmeasured(busy_workers: int) -> Demand:
    return Demand(0, busy_workers, "no step has ended lately" if busy_workers else "it is idle")


def _trend(pool: Reading, load: Callable[[Usage], float], policy: ScalingPolicy) -> float:
    """The factor by which a rising load will have grown when a worker ordered now is ready."""
    recent, earlier = pool.recent, pool.earlier
    if earlier.span_s < recent.span_s or not load(recent):
        return 1.0
    rise_per_s = (load(recent) - _NOISE * load(earlier)) / ((recent.span_s + earlier.span_s) / 2)
    ahead_s = recent.span_s / 2 + policy.startup_s
    return min(_MAX_GROWTH, 1 + max(0.0, rise_per_s) * ahead_s / load(recent))


def _servers(load: float, patience: float) -> int:
    """The fewest servers at which few wait for more than `patience` service times (Erlang C)."""
    servers, all_busy = 0, 1.0
    while True:
        servers += 1
        all_busy = load * all_busy / (servers + load * all_busy)
        if servers > load:
            waits = all_busy / (1 - load / servers * (1 - all_busy))
            if waits * math.exp((load - servers) * patience) <= LATE_SHARE:
                return servers
