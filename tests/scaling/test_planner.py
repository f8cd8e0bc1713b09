"""The planner, fed by simulated workers whose load a test chooses."""

import itertools
import random
from dataclasses import replace

import pytest
from msgspec.structs import replace as changed

from harness.simulated_pools import Costs, Request, simulate
from kvrelay.operator.planner import STALE_S, Planner
from kvrelay.operator.policy import Bounds, ScalingPolicy
from kvrelay.protocol.messages import Blocks, Load, Peer, Status, Work, WorkerInfo

# A prompt of 1,000 tokens takes 0.1 s. A step takes 10 ms, and 1 ms more for every ten rows.
COSTS = Costs(token_s=1e-4, pair_s=0, step_s=0.01, context_s=0, kv_tokens=10**7, max_running=10**4)
POLICY = ScalingPolicy(
    ttft_target_s=1,
    token_gap_target_s=0.02,
    bounds={"prefill": Bounds(1, 16, 1), "decode": Bounds(1, 16, 1)},
    gpu_budget=None,
    startup_s=20,
    interval_s=2,
)
ONE_EACH = {"prefill": 1, "decode": 1}


def arrivals(rate, span_s, prompt=1000, answer=100):
    """Poisson arrivals. `rate` is per second, or a function of the time that gives that."""
    generator, now_s, requests = random.Random(0), 0.0, []
    while now_s < span_s:
        requests.append(Request(now_s, prompt, answer))
        now_s += generator.expovariate(rate(now_s) if callable(rate) else rate)
    return requests


def sizes_of(requests, policy=POLICY, costs=COSTS, start=ONE_EACH):
    return [(p, d) for _, p, d in simulate(requests, costs, start, policy).sizes]


def share_met(outcome, since_s=0):
    runs = [run for run in outcome.runs if run.request.arrival_s >= since_s]
    met = [r.ttft_s <= POLICY.ttft_target_s and r.gap_s <= POLICY.token_gap_target_s for r in runs]
    return sum(met) / len(met)


def heartbeats(now_s, busy=0.0):
    """One worker in each pool, of which prefill is busy for this share of the time."""
    prefill = Work(rooms=int(10 * busy * now_s), computed_tokens=int(1e4 * busy * now_s))
    prefill.busy_s = busy * now_s
    return [
        Status(
            now_s,
            WorkerInfo(Peer(role), role, 0, "", "", 1, 1, 16, 0, 1000),
            "ready",
            Load(0, 0, 0, 0, Blocks(1000, 0, 0, 0), work=work),
            (),
        )
        for role, work in (("prefill", prefill), ("decode", Work()))
    ]


def fed(seconds, busy=0.0, policy=POLICY):
    planner = Planner(policy)
    for now_s in range(seconds + 1):
        planner.observe(now_s, heartbeats(now_s, busy))
    return planner


def test_long_prompts_grow_prefill_and_long_answers_grow_decode():
    for requests, grown, other in (
        (arrivals(5, 300, prompt=4000, answer=20), 1, 2),
        (arrivals(5, 300, prompt=100, answer=2000), 2, 1),
    ):
        outcome = simulate(requests, COSTS, ONE_EACH, POLICY)

        assert 3 <= outcome.sizes[-1][grown] <= 5
        assert {sizes[other] for sizes in outcome.sizes} == {1}
        assert share_met(outcome, since_s=150) > 0.95
        assert share_met(simulate(requests, COSTS, ONE_EACH), since_s=150) < 0.05


def test_tighter_targets_and_slower_workers_take_more_workers():
    requests = arrivals(10, 300, prompt=2500, answer=1000)
    prefill, decode = sizes_of(requests)[-1]

    assert sizes_of(requests, replace(POLICY, ttft_target_s=0.3))[-1][0] > prefill
    assert sizes_of(requests, replace(POLICY, token_gap_target_s=0.015))[-1][1] > decode
    slower = sizes_of(requests, costs=replace(COSTS, token_s=2e-4))[-1]
    assert slower[0] > prefill and slower[1] > decode


@pytest.mark.parametrize("limit", [{"kv_tokens": 10_000}, {"max_running": 8}])
def test_decode_grows_when_sequences_do_not_fit_though_steps_are_fast(limit):
    requests = arrivals(5, 300, answer=400)
    outcome = simulate(requests, replace(COSTS, **limit), ONE_EACH, POLICY)

    assert sizes_of(requests)[-1][1] == 1
    assert 3 <= outcome.sizes[-1][2] <= 6
    assert share_met(outcome, since_s=200) > 0.95


def test_a_target_that_no_size_meets_does_not_run_up_to_the_bounds():
    policy = replace(POLICY, ttft_target_s=0.01, token_gap_target_s=0.001)

    assert max(map(max, sizes_of(arrivals(5, 300), policy))) <= 4
    assert "no size meets the TTFT" in fed(30, 0.5, policy).plan(30, ONE_EACH)["prefill"].reason


def test_sizes_stay_within_their_bounds():
    policy = replace(POLICY, bounds={"prefill": Bounds(2, 3, 1), "decode": Bounds(2, 4, 1)})
    requests = arrivals(lambda now_s: 30 if now_s < 60 else 0.5, 500, prompt=2000, answer=1000)
    sizes = sizes_of(requests, policy, start={"prefill": 2, "decode": 2})

    assert (3, 4) in sizes and sizes[-1] == (2, 2)
    assert all(2 <= prefill <= 3 and 2 <= decode <= 4 for prefill, decode in sizes)


def test_the_gpu_budget_holds_and_moves_to_the_pool_that_needs_it():
    policy = replace(POLICY, bounds=POLICY.bounds | {"decode": Bounds(1, 16, 2)}, gpu_budget=7)
    later = [r._replace(arrival_s=r.arrival_s + 200) for r in arrivals(5, 300, 100, 3000)]
    sizes = sizes_of(arrivals(10, 200, prompt=4500, answer=10) + later, policy)

    assert all(prefill + 2 * decode <= 7 for prefill, decode in sizes)
    assert (5, 1) in sizes and sizes[-1] == (1, 3)


def test_pools_that_both_want_more_than_the_budget_settle():
    requests = arrivals(10, 600, prompt=3000, answer=1500)
    outcome = simulate(requests, COSTS, ONE_EACH, replace(POLICY, gpu_budget=6))

    time_s, prefill, decode = outcome.sizes[-1]
    assert prefill + decode == 6 and min(prefill, decode) >= 2 and time_s < 300


def test_workers_that_are_starting_are_not_ordered_again():
    planner, sizes = fed(30, busy=0.99), dict(ONE_EACH)
    sizes["prefill"] = ordered = planner.plan(30, sizes)["prefill"].size
    assert ordered > 1

    for now_s in range(31, 200):
        planner.observe(now_s, heartbeats(now_s, busy=0.99))
        assert planner.plan(now_s, sizes)["prefill"].size == ordered


def test_a_rising_load_is_met_ahead_by_the_start_up_time():
    requests = arrivals(lambda now_s: 5 + now_s / 10, 400, answer=2)

    def first_growth_s(startup_s):
        # The interval is long enough to set the window, so that only the look-ahead differs.
        policy = replace(POLICY, startup_s=startup_s, interval_s=20)
        sizes = simulate(requests, COSTS, {"prefill": 1, "decode": 1}, policy).sizes
        return next(time_s for time_s, prefill, _ in sizes if prefill >= 4)

    assert first_growth_s(60) <= first_growth_s(0) - 30


def test_a_load_that_comes_and_goes_quickly_causes_no_flapping():
    requests = arrivals(lambda now_s: 30 if now_s % 30 < 15 else 2, 900, answer=2)
    outcome = simulate(requests, COSTS, ONE_EACH, POLICY)

    assert outcome.sizes[-1][1] >= 3
    assert len([time_s for time_s, *_ in outcome.sizes if time_s > 200]) <= 2


def test_no_pool_shrinks_soon_after_it_was_resized():
    requests = arrivals(lambda now_s: 40 if now_s % 200 < 30 else 1, 700, answer=2)
    sizes = simulate(requests, COSTS, ONE_EACH, POLICY).sizes
    waits_s = [new[0] - old[0] for old, new in itertools.pairwise(sizes) if new[1] < old[1]]

    assert waits_s and min(waits_s) >= POLICY.patience_s


def test_a_size_that_someone_else_set_is_given_time():
    planner, large = fed(100), {"prefill": 5, "decode": 1}
    planner.plan(100, ONE_EACH)
    decided = []
    for now_s in range(101, 102 + int(POLICY.patience_s)):
        planner.observe(now_s, heartbeats(now_s))
        decided.append(planner.plan(now_s, large)["prefill"].size)

    assert set(decided[:-1]) == {5} and decided[-1] == 1


def test_a_shrink_that_was_undone_is_not_tried_again_soon():
    planner, large = fed(100), {"prefill": 2, "decode": 1}
    for now_s, sizes in enumerate([large, ONE_EACH, large], 100):
        planner.plan(now_s, sizes)
    shrunk_s = 103
    while (decision := planner.plan(shrunk_s, large)["prefill"]).size == 2:
        assert "undone" in decision.reason and shrunk_s < 1000
        shrunk_s += 1
        planner.observe(shrunk_s, heartbeats(shrunk_s))

    assert shrunk_s > 103 + 3 * POLICY.patience_s


def silent(planner):
    planner.observe(101, heartbeats(101), silent=2)
    return 101, "2 of the registered workers did not answer"


def unheard(planner):
    return 101 + STALE_S, "no worker has been heard"


def draining(planner):
    prefill, decode = heartbeats(101)
    planner.observe(101, [prefill, changed(decode, state="draining")])
    return 101, "no decode worker is ready"


def just_back(planner):
    planner.observe(200, heartbeats(200))
    return 200, "not been measured for long enough"


@pytest.mark.parametrize("fault", [silent, unheard, draining, just_back])
@pytest.mark.parametrize(("busy", "size"), [(0.0, 4), (0.99, 1)])
def test_stale_data_moves_nothing(fault, busy, size):
    planner, sizes = fed(100, busy), {"prefill": size, "decode": 1}
    assert planner.plan(100, sizes)["prefill"].size != size

    now_s, words = fault(planner)
    decision = planner.plan(now_s, sizes)["prefill"]
    assert (decision.size, decision.needed) == (size, None) and words in decision.reason


def test_a_pool_that_was_set_to_zero_is_brought_back():
    decision = Planner(POLICY).plan(0, {"prefill": 0, "decode": 1})["prefill"]

    assert decision.size == 1 and "--min-prefill is 1" in decision.reason


def test_a_reason_gives_the_measurements_and_the_limit_that_applied():
    def reason(**limits):
        return fed(30, 0.99, replace(POLICY, **limits)).plan(30, ONE_EACH)["prefill"].reason

    assert reason().startswith("prompts keep 1.0 workers busy at 10,000 tokens/s each")
    assert reason(gpu_budget=2).endswith("that needs 2; --gpu-budget is 2")
    assert reason(bounds=POLICY.bounds | {"prefill": Bounds(1, 1, 1)}).endswith(
        "--max-prefill is 1"
    )
