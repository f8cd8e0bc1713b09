"""The simulation's cost model, its search for a fixed split, and the command."""

import itertools
import json
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from harness.fixed_splits import cheapest_split, score
from harness.simulated_pools import Costs, Request, simulate
from tests.scaling.test_planner import COSTS, ONE_EACH, POLICY, arrivals


def test_requests_take_what_the_cost_model_says():
    costs = Costs(token_s=1e-4, pair_s=1e-8, step_s=0.01, context_s=1e-7)
    first, second = simulate([Request(0.5, 10_000, 11)] * 2, costs, ONE_EACH).runs

    assert (first.ttft_s, second.ttft_s) == pytest.approx((1.5, 3.0))
    assert first.gap_s == pytest.approx(0.01 + 1e-4 + 1e-3, rel=1e-3)


def test_the_search_finds_the_cheapest_split():
    requests = arrivals(8, 60, prompt=2000, answer=1500)
    fixed = cache(
        lambda p, d: score(simulate(requests, COSTS, {"prefill": p, "decode": d}), POLICY)
    )
    splits = itertools.product(range(1, 7), repeat=2)
    fewest = min(sum(split) for split in splits if fixed(*split).share >= 0.95)

    for guess in [(1, 1), (6, 6), (1, 6)]:
        found = cheapest_split(fixed, 0.95, guess)
        assert found.share >= 0.95 and sum(found.sizes[0][1:]) == fewest > 2


def test_the_command_reports_and_plots(tmp_path):
    lines = [
        {"timestamp": 1000 * r.arrival_s, "input_length": r.prompt, "output_length": r.answer}
        for r in arrivals(1, 100, prompt=8000)
    ]
    trace, picture = tmp_path / "trace.jsonl", tmp_path / "plot.png"
    trace.write_text("".join(json.dumps(line) + "\r\n" for line in lines), encoding="utf-8-sig")
    words = ["-m", "benchmarks.autoscaling", trace, "--hours", "0.1", "--plot", picture]
    text = subprocess.check_output(
        [sys.executable, *words], text=True, cwd=Path(__file__).parents[2]
    )

    assert "A simulation" in text and f"recorded: {len(lines)} requests" in text
    assert text.count("that does as well") == 3
    assert picture.read_bytes().startswith(b"\x89PNG")
