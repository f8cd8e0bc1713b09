"""The parts of `kvrelay bench` that need no server."""

import itertools
import json
import statistics
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.bench import goodput
from kvrelay.bench.arrivals import poisson_pattern
from kvrelay.bench.client import Stream
from kvrelay.bench.prompts import Prompts
from kvrelay.bench.results import Results, Run, Trial
from kvrelay.bench.session import Target, schedule
from kvrelay.bench.settings import BenchSettings, MeasureSettings
from kvrelay.bench.summary import Targets, stream_tok_s, summarize
from kvrelay.bench.trace import read_trace, replay
from kvrelay.bench.workloads import chosen_workloads
from kvrelay.runtime.errors import StartupError


def stream(*chunks_s, tokens=None):
    pause_s = max((b - a for a, b in itertools.pairwise(chunks_s)), default=0)
    return Stream(0, list(chunks_s), pause_s, 10, tokens or len(chunks_s), ended_s=chunks_s[-1])


def test_a_failure_adds_time_but_no_tokens_and_no_latency():
    failed = Stream(0, [0.001], error="cut off", ended_s=10)
    summary = summarize([stream(1, 1.1, 1.2), stream(2, 2.1, 4.1), stream(3, 3.1, 3.4), failed])
    assert (summary["output_tok_s"], summary["served_req_s"]) == (0.9, 0.3)
    assert (summary["ttft_p50_ms"], summary["ttft_max_ms"]) == (2000, 3000)
    assert (summary["gap_p50_ms"], summary["gap_max_ms"]) == (100, 2000)
    assert summary["pause_p50_ms"] == 300
    assert "cached_share" not in summary


def test_speed_counts_tokens_and_not_chunks():
    assert stream_tok_s([stream(1, 2, 3, tokens=21)]) == 10
    assert stream_tok_s([stream(1, tokens=21)]) is None


def test_a_miss_is_known_as_soon_as_it_is_certain():
    miss = Targets(ttft_s=5, pause_ms=250).miss
    assert [miss(Stream(0), now_s) for now_s in (4.9, 5.1)] == [None, "ttft"]
    assert [miss(stream(1, later_s), 99) for later_s in (1.2, 1.3)] == [None, "pause"]
    assert miss(Stream(0, error="HTTP 429"), 0) == "error"


@given(st.integers(1, 200), st.floats(0, 1), st.integers(0, 9))
def test_a_pattern_has_its_exact_rate_and_share_of_long_prompts(count, share, seed):
    pattern = poisson_pattern(count, share, seed)
    assert pattern == poisson_pattern(count, share, seed)
    assert len(pattern) == count
    assert pattern[-1][0] == pytest.approx(count - 1)
    assert sum(is_long for _, is_long in pattern) == round(count * share)


def test_gaps_between_arrivals_are_exponential_and_unordered():
    gaps = [b[0] - a[0] for a, b in itertools.pairwise(poisson_pattern(2000, 0, 0))]
    assert statistics.stdev(gaps) == pytest.approx(1, abs=0.02)
    assert statistics.median(gaps) == pytest.approx(0.693, abs=0.01)
    assert abs(statistics.correlation(gaps[1:], gaps[:-1])) < 0.1


def search(edge, rate, most_trials=20, step=2, most_open=5):
    run = Run("goodput", "", "")
    while rate and len(run.trials) < most_trials:
        run.trials.append(Trial(rate, rate <= edge, 40, {}, most_open, 1, {}))
        rate = goodput.next_rate(run.trials, step, 0.1)
    goodput.conclude(run, 40, 0.1)
    return run


@given(st.floats(0.13, 1.9))
def test_the_search_finds_the_edge_from_below_in_few_trials(edge):
    run = search(edge, 0.5)
    assert edge / 1.101 <= run.figures["goodput_req_s"] <= edge + 1e-4
    assert len(run.trials) <= 6
    assert not run.notes and not run.at_least


def test_a_search_from_the_last_result_takes_two_trials():
    assert [trial.rate_req_s for trial in search(1.05, 1, step=1.1).trials] == [1, 1.1]


def test_the_search_says_what_it_left_open():
    top, bottom, coarse = search(99, 1, 3), search(0, 1, 3), search(1.5, 1, 2)
    assert (top.figures, top.at_least) == ({"goodput_req_s": 4}, True)
    assert "top was not found" in top.notes[0]
    assert (bottom.figures, bottom.notes) == (
        {"goodput_req_s": 0},
        ["no rate passed, down to 0.25/s"],
    )
    assert "below 2/s" in coarse.notes[0]
    assert "burst" in search(1.5, 1, most_open=39).notes[0]
    assert len(search(0, 1, most_open=1).trials) == 1


def line(timestamp, length, ids):
    fields = {"timestamp": timestamp, "input_length": length, "output_length": 80, "hash_ids": ids}
    return json.dumps(fields)


def test_a_trace_keeps_its_sharing_and_timing_when_scaled(tmp_path):
    lines = [line(3000, 1100, [0, 7, 8]), "", line(1000, 1024, [0, 1]), line(9000, 64, []), " "]
    path = tmp_path / "trace"
    path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    settings, entries = MeasureSettings(speedup=4, length_scale=1 / 16), read_trace(path, 512, None)
    times, (first, second, third) = zip(*replay(entries, settings, Prompts(40000)), strict=True)
    assert times == (0, 0.5, 2)
    assert [len(each.prompt) for each in (first, second, third)] == [64, 69, 4]
    assert first.output_tokens == 5
    assert first.prompt[:32] == second.prompt[:32]
    assert first.prompt[32:] != second.prompt[32:64]
    assert next(replay(entries, settings, Prompts(40000)))[1].prompt[:32] != first.prompt[:32]
    assert read_trace(path, 512, 1) == entries[:1]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("{oops", "malformed"),
        ('{"timestamp": 1}', "input_length"),
        (line(1, -5, []), "input_length"),
        (line(1, 64, [1, 2, 3, 4]), "--trace-block-tokens"),
    ],
)
def test_a_bad_line_is_named(tmp_path, bad, cause):
    (tmp_path / "trace").write_text(f"{line(0, 9, [0])}\n\n{bad}\n")
    with pytest.raises(StartupError, match=f"line 3: .*{cause}"):
        read_trace(tmp_path / "trace", 512, None)


def test_files_merge_by_label_and_shapes_keep_apart(tmp_path):
    def saved(name, *runs):
        results = Results.of_files([])
        results.server("a", "url", "model").runs += runs
        (tmp_path / name).write_text(results.to_json())
        return tmp_path / name

    def run(shape, value, **more):
        return Run("chat", shape, f"at {value}", {"chat_tok_s": value}, **more)

    one = saved("one", run("16", 10), run("160", 500), run("16", 1, interrupted=True))
    two = saved("two", run("16", 20), run("16", 90))
    medians = json.loads(Results.of_files([one, two, two]).to_json())["medians"]
    assert [(m["shape"], m["figures"]["chat_tok_s"]) for m in medians] == [("16", 20), ("160", 500)]


def test_servers_alternate_within_each_repeat():
    a = Target("a", "", MeasureSettings(workload="chat,goodput", repeats=2, goodput_repeats=1))
    b = Target("b", "", MeasureSettings(workload="chat", repeats=2))
    order = [f"{repeat} {name} {target.label}" for repeat, name, target in schedule([a, b])]
    assert order == ["0 chat a", "0 chat b", "0 goodput a", "1 chat a", "1 chat b"]


def test_the_default_workloads_have_their_published_shapes():
    assert {name: each.shape for name, each in chosen_workloads(MeasureSettings()).items()} == {
        "single": "3 requests in turn, 64 in, 128 out",
        "long": "3 requests in turn, 1,536 in, 1 out",
        "chat": "16 clients, 32 requests, 226 in, 204 out",
        "mixed": "8 streams, 32 in, 384 out; 3 prompts of 1,536",
    }


def test_the_manual_lists_every_option():
    page = (Path(__file__).parents[2] / "docs/bench.md").read_text().partition("## Options")[2]
    flags = [f"`--{name.replace('_', '-')}`" for name in BenchSettings.model_fields]
    assert [flag for flag in flags if flag not in page] == []
