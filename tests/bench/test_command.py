"""`kvrelay bench` and benchmarks/compare.py against a mock server."""

import asyncio
import contextlib
import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

from harness.cluster import KVRELAY, flags, has_ended
from harness.ports import free_port
from harness.waiting import wait_until
from kvrelay.bench import client, outputs, session, texts, workloads
from kvrelay.bench.arrivals import open_loop
from kvrelay.bench.client import connect
from kvrelay.bench.goodput import run_trial
from kvrelay.bench.prompts import ChatRequest, Request
from kvrelay.bench.settings import WORKLOAD_NAMES, MeasureSettings
from kvrelay.bench.summary import Targets
from kvrelay.cli.main import app
from kvrelay.runtime.errors import StartupError
from tests.bench import mock as faults
from tests.bench.mock import serving

ROOT = Path(__file__).parents[2]
PATIENT = {"ttft_target_s": 200, "pause_target_ms": 200_000}


@pytest.fixture
def mock():
    with serving() as server:
        yield server


@pytest.fixture(autouse=True)
def _keep_the_signal_handlers():
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


def bench(*words, status=0, **options):
    result = CliRunner().invoke(app, ["bench", *words, *flags(**options)], catch_exceptions=False)
    assert (result.exit_code, result.stderr) == (status, "")
    return result.stdout


def runs(*words, **options):
    return json.loads(bench(*words, format="json", **options))["servers"][0]["runs"]


def test_every_workload_is_measured_saved_and_plotted(mock, tmp_path, monkeypatch):
    monkeypatch.setattr(workloads.Mixed, "first_visit_s", 0)
    monkeypatch.setattr(workloads.Mixed, "between_visits_s", 0)
    trace, saved, picture = tmp_path / "trace", tmp_path / "out.json", tmp_path / "out.svg"
    trace.write_text('{"timestamp":0,"input_length":9,"output_length":6,"hash_ids":[1]}\n' * 2)
    sizes = {"requests": 8, "output_tokens": 12, "prefix_tokens": 192, "rate": 20, "max_trials": 2}
    table = bench(
        *flags(url=mock.url, label="[a], $x^$", workload=",".join(WORKLOAD_NAMES), trace=trace),
        *flags(output=saved, **sizes, **PATIENT),
    )
    figures = {m["workload"]: m["figures"] for m in json.loads(saved.read_text())["medians"]}
    assert tuple(figures) == WORKLOAD_NAMES
    chat = figures["chat"]
    assert chat["chat_tok_s"] * chat["duration_s"] == pytest.approx(32 * 12, rel=1e-3)
    assert figures["prefix"]["prefix_cached_share"] == pytest.approx(4 * 192 / (8 * 256), abs=0.01)
    assert figures["trace"]["trace_cached_share"] == pytest.approx(0.5, abs=0.12)
    assert figures["goodput"]["goodput_req_s"] == 40
    assert {body["model"] for body in mock.bodies} == {"first"}
    assert "[a], $x^$: the top was not found" in table

    sent = len(mock.bodies)
    assert bench(load=saved, plot=picture) == table
    assert len(mock.bodies) == sent
    assert all(text in picture.read_text() for text in ("mixed: longest pause", "&gt;= 40.0"))


def test_each_repeat_sends_the_next_text_and_lets_its_answer_end(mock):
    measured = runs(url=mock.url, workload="edit", repeats=3, output_tokens=50)
    sent = [body for body in mock.bodies if body["max_tokens"] == 50]
    assert [body["messages"][-1]["content"] for body in sent] == list(texts.EDITS)
    assert not any("ignore_eos" in body for body in mock.bodies)
    for run in measured:
        assert list(run["answers"].values()) == ["abc " * faults.CHAT_TOKENS]
        assert run["figures"]["edit_drafted_share"] == faults.CHAT_DRAFTS / faults.CHAT_TOKENS


def test_a_chunk_with_only_the_role_is_not_a_first_token(mock):
    stream = with_client(mock, lambda client: client.send(ChatRequest((("user", "a b"),), 9)))
    assert (len(stream.chunks_s), stream.prompt_tokens) == (faults.CHAT_TOKENS, 2)


def test_an_agents_turns_show_an_answer_that_was_not_cached(mock):
    for run in runs(url=mock.url, workload="agent", requests=10, repeats=2):
        prompts = [turn["prompt_tokens"] for turn in run["turns"]]
        cached = [turn["cached_tokens"] for turn in run["turns"]]
        assert len(prompts) == 10 and cached[0] <= 1 and cached[1:] == prompts[:-1]
        assert run["figures"]["agent_recomputed_tokens"] == faults.CHAT_TOKENS


def test_prompts_repeat_only_with_a_seed_and_never_between_repeats(mock):
    def prompts(**options):
        mock.bodies.clear()
        assert len(runs(url=mock.url, workload="long", repeats=2, **options)) == 2
        return {tuple(body["prompt"]) for body in mock.bodies if body["max_tokens"] == 1}

    assert len(prompts() | prompts()) == 12
    seeded = prompts(seed=0)
    assert len(seeded) == 6 and seeded == prompts(seed=0)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (faults.REFUSED, "HTTP 429: too [busy]"),
        (faults.ERROR_EVENT, "a worker died"),
        (faults.CUT_OFF, "not completed"),
        (faults.SHORT, "ignore_eos"),
        (faults.NO_USAGE, "without usage"),
        (faults.GARBLED, "not in OpenAI's format"),
    ],
)
def test_a_failed_request_is_a_miss_with_a_cause(mock, fault, cause):
    arrivals = {"workload": "poisson", "requests": 2, "rate": 100}
    (run,) = runs(url=mock.url, **arrivals, output_tokens=fault, status=1)
    assert run["figures"] == {"poisson_met_share": 0}
    assert sum(count for text, count in run["errors"].items() if cause in text) == 2


def with_client(mock, work, **options):
    async def main():
        async with connect(mock.url, MeasureSettings(**options)) as client:
            return await work(client)

    return asyncio.run(main())


def test_a_request_that_hangs_times_out(mock):
    stream = with_client(
        mock, lambda client: client.send(Request([1], faults.HANGS)), timeout_s=0.1
    )
    assert "--timeout-s" in stream.error


def test_a_trial_that_has_failed_cancels_its_160_open_requests(mock):
    class Late(Targets):
        def miss(self, stream, now_s):
            return "ttft" if mock.open == 160 else None

    arrivals = [(0, Request([1], faults.HANGS))] * 160 + [(3600, Request([1], 1))]
    trial = with_client(mock, lambda client: run_trial(client, 1, arrivals, Late(0, 0)))
    assert (trial.passed, trial.sent, trial.most_open) == (False, 160, 160)
    wait_until(lambda: mock.open == 0, "the server to see every request cancelled")


@pytest.mark.parametrize(("refused", "passed"), [(2, True), (3, False)])
def test_a_trial_allows_a_tenth_of_its_requests_to_miss(mock, refused, passed):
    lengths = [faults.REFUSED] * refused + [1] * (20 - refused)
    arrivals = [(0, Request([1], length)) for length in lengths]
    trial = with_client(mock, lambda client: run_trial(client, 1, arrivals, Targets(200, 200_000)))
    assert (trial.passed, trial.misses) == (passed, {"error": refused})


def test_idle_time_is_skipped_without_making_requests_meet(mock):
    arrivals = [(3600 * hour, Request([1], 9)) for hour in range(3)]
    streams = with_client(mock, lambda client: open_loop(client, arrivals, skip_idle=True))
    assert [stream.output_tokens for stream in streams] == [9, 9, 9]
    assert mock.most_open == 1


def test_no_passing_rate_is_said_so(mock):
    table = bench(url=mock.url, workload="goodput", rate=1e-6, ttft_target_s=1e-9, requests=2)
    assert "none passed" in table and "each request ran alone" in table


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/", "/v1/completions"])
def test_a_url_and_key_work_as_people_type_them(ending):
    with serving(key="secret") as mock:
        url = f" {mock.url.removeprefix('http://')}{ending} "
        assert runs(url=url, api_key="secret\n", workload="Long")[0]["requests"] == 3
        with pytest.raises(StartupError, match=r"401 \(check --api-key\): who are you"):
            bench(url=url)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"workload": "chats"}, "no workload is named 'chats'"),
        ({"workload": "trace"}, "needs --trace"),
        ({"trace": "/no/such"}, "cannot read the trace"),
        ({"rate": 0}, "--rate"),
        ({"output": "/no/such/out.json"}, "cannot write"),
        ({"output": "."}, "cannot write"),
        ({"plot": "out.txt"}, "must end in"),
        ({"plot": "out.png"}, "needs matplotlib"),
        ({"load": __file__}, "not written by kvrelay bench"),
    ],
)
def test_bad_options_are_named_before_anything_is_sent(mock, monkeypatch, options, cause):
    monkeypatch.setattr(outputs, "find_spec", lambda name: None)
    with pytest.raises(StartupError, match=cause):
        bench(url=mock.url, **options)
    assert not mock.bodies


def test_ctrl_c_keeps_what_was_measured(mock, tmp_path):
    options = {"workload": "long,chat", "output_tokens": faults.HANGS, "output": tmp_path / "out"}
    command = [*KVRELAY, "bench", *flags(url=mock.url, **options)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: mock.open == 16, "chat to begin")
        finally:
            process.send_signal(signal.SIGINT)
        assert "long: 3 requests" in process.stdout.read()
    assert process.returncode == 130
    assert json.loads((tmp_path / "out").read_text())["medians"][0]["figures"]["long_ttft_ms"] > 0


def test_a_signal_that_a_library_swallows_still_ends_the_session(mock, monkeypatch):
    decode = client._decode_chunk

    def decode_and_swallow_a_signal(data):
        with contextlib.suppress(BaseException):
            signal.raise_signal(signal.SIGTERM)
        return decode(data)

    monkeypatch.setattr(client, "_decode_chunk", decode_and_swallow_a_signal)
    result = CliRunner().invoke(app, ["bench", *flags(url=mock.url, workload="long")])
    assert (result.exit_code, len(mock.bodies)) == (130, 1)
    assert "keeping what was measured" in result.stderr


def test_other_commands_do_not_load_the_benchmark():
    code = "import sys, kvrelay.cli.main; sys.exit('aiohttp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_compare_pauses_the_others_and_leaves_no_server_behind(tmp_path):
    plan = f"[bench]\nworkload = 'long,chat'\noutput_tokens = {faults.HANGS}\n"
    for label, needs in (("a", []), ("b", []), ("absent", ["NO_SUCH_PEER"])):
        plan += f"[[server]]\nlabel = '{label}'\nport = {free_port()}\nneeds = {needs}\n"
        plan += f"ready = '/v1/models'\ncommand = 'python {faults.__file__} $PORT'\n"
    (tmp_path / "plan.toml").write_text(plan)
    saved = tmp_path / "out.json"
    saved.touch()
    command = [sys.executable, ROOT / "benchmarks/compare.py", tmp_path / "plan.toml"]
    with subprocess.Popen([*command, "--output", saved], stderr=subprocess.PIPE) as process:
        try:
            wait_until(lambda: saved.read_text().count('"started"') == 2, "long")
            servers = sorted(psutil.Process(process.pid).children(), key=psutil.Process.create_time)
            wait_until(
                lambda: [s.status() == psutil.STATUS_STOPPED for s in servers] == [False, True],
                "a to run chat while b is paused",
            )
        finally:
            process.terminate()
        assert b"leaving out absent: NO_SUCH_PEER" in process.stderr.read()
    assert process.returncode == 130
    assert all(map(has_ended, servers))
    assert [median["label"] for median in json.loads(saved.read_text())["medians"]] == ["a", "b"]


def test_compare_outlasts_servers_that_do_not_start_or_that_crash(mock, tmp_path):
    serve = f"python {faults.__file__} $PORT"
    servers = {
        "broken": (free_port(), "echo no such flag; exit 1", 4),
        "taken": (mock.url.rpartition(":")[2], serve, 4),
        "crashing": (free_port(), serve, faults.CRASHES),
        "sound": (free_port(), serve, 4),
    }
    plan = "[bench]\nworkload = 'single,long'\nrequests = 1\n"
    for label, (port, command, tokens) in servers.items():
        plan += f"[[server]]\nlabel = '{label}'\nport = {port}\ncommand = '{command}'\n"
        plan += f"ready = '/v1/models'\nbench.output_tokens = {tokens}\n"
    (tmp_path / "plan.toml").write_text(plan)
    command = [sys.executable, ROOT / "benchmarks/compare.py", tmp_path / "plan.toml"]
    done = subprocess.run([*command, "--output", tmp_path / "out"], capture_output=True, text=True)
    assert done.returncode == 1
    assert all(text in done.stderr for text in ("no such flag", "leaving out taken", "has exited"))
    saved = json.loads((tmp_path / "out").read_text())["servers"]
    failed = {each["label"]: [bool(run["errors"]) for run in each["runs"]] for each in saved}
    assert failed == {"crashing": [True, False], "sound": [False, False]}
    assert not mock.bodies


@pytest.mark.parametrize(
    ("word", "status", "verdict"),
    [
        ("abd", 1, "0 of 2 answers"),
        pytest.param("abc", 0, "2 of 2 answers", marks=pytest.mark.exhaustive),
    ],
)
def test_compare_checks_that_answers_are_the_same(tmp_path, word, status, verdict):
    plan = "[bench]\nworkload = 'prose,code'\n"
    for label, own in (("a", "abc"), ("b", word)):
        plan += f"[[server]]\nlabel = '{label}'\nport = {free_port()}\nready = '/v1/models'\n"
        plan += f"command = 'python {faults.__file__} $PORT {own}'\n"
    (tmp_path / "plan.toml").write_text(plan + "same_answers_as = 'a'\n")
    command = [sys.executable, ROOT / "benchmarks/compare.py", tmp_path / "plan.toml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status and f"b: {verdict} equal those of a" in done.stdout


def test_a_server_that_stops_answering_is_given_up(mock, monkeypatch):
    def refuse_from_now_on(*_):
        monkeypatch.setattr(session, "_WARM_UP_LENGTHS", (1, faults.REFUSED))

    monkeypatch.setattr(outputs.Outputs, "save", refuse_from_now_on)
    good, *bad = runs(url=mock.url, workload="single", output_tokens=12, repeats=4, status=1)
    assert good["notes"][0].startswith("66.67% of the tokens had no chunk")
    assert ["skipped" in cause for run in bad for cause in run["errors"]] == [False, False, True]
    assert sum(body["max_tokens"] == faults.REFUSED for body in mock.bodies) == 2
