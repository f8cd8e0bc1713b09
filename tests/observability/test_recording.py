"""Histograms, the timeline, log lines and the tracing variables, with no cluster."""

import json
import logging
import os
import random
import subprocess
import sys

import pytest
from prometheus_client import Histogram

from kvrelay.frontend.dispatch.prompt import Prompt
from kvrelay.frontend.dispatch.request import Request, Room, RoomEvent, Subrequest
from kvrelay.frontend.telemetry import timeline
from kvrelay.runtime import tracing
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.logs import JsonFormatter, TextFormatter, fields
from kvrelay.runtime.metrics import BOUNDS_S, Durations, histogram, quantile_s


def test_our_histogram_gives_the_samples_that_prometheus_clients_would():
    generator = random.Random(0)
    ours, theirs = Durations(), Histogram("t", "", buckets=BOUNDS_S, registry=None)
    for duration_s in [0, *BOUNDS_S, 1e6, *(generator.lognormvariate(-2, 3) for _ in range(500))]:
        ours.add(duration_s)
        theirs.observe(duration_s)
    expected = [s for s in next(iter(theirs.collect())).samples if s.name != "t_created"]
    assert histogram("t", "", ours).samples == expected


@pytest.mark.parametrize(
    ("durations_s", "share", "estimate_s"),
    [
        ([], 0.5, None),
        ([1.1, 1.4], 0.5, 1.25),
        ([0.0001] * 9 + [2.5], 0.95, 2.5),
        ([1e6], 0.5, 600),
    ],
)
def test_quantiles(durations_s, share, estimate_s):
    durations = Durations()
    for duration_s in durations_s:
        durations.add(duration_s)
    assert quantile_s(durations.counts, share) == pytest.approx(estimate_s)


def test_a_retried_subrequest_stays_on_the_timeline_after_the_recent_ones_have_passed():
    rows = timeline.Timeline()
    for number in range(3 * timeline.RECENT):
        subrequest = Subrequest(
            Request(f"r{number}", None, 0, 1), 0, Prompt((1, 2), None), [[7]], {0}
        )
        room = subrequest.latest = Room(number, subrequest, {0}, (), 0)
        rows.begin(subrequest, number)
        rows.note(RoomEvent(room, "queued"), number)
        for _ in range(2 * timeline.MAX_HISTORY if number == 0 else 0):
            rows.note(RoomEvent(room, "retried", "lost"), 0.25)
        subrequest.outcome = "done"
        assert rows.note(RoomEvent(room, "done"), number + 0.5)

    newest, *_, oldest = shown = rows.rows(1000)
    assert (len(shown), newest["request"]) == (timeline.RECENT + 1, f"r{3 * timeline.RECENT - 1}")
    assert (oldest["request"], oldest["duration_s"]) == ("r0", 0.5)
    assert oldest["retries"] == [("lost", 0.25)] * timeline.MAX_HISTORY


def record_of(reason):
    try:
        raise ValueError("boom")
    except ValueError:
        extra = fields(request="cmpl-1", room=str(2**63 - 1), decode=None)
        logger = logging.getLogger("kvrelay.test")
        return logger.makeRecord(
            logger.name, logging.WARNING, "", 0, "no: %s", (reason,), sys.exc_info(), extra=extra
        )


def test_a_reason_cannot_forge_a_text_line():
    first, second, *_ = TextFormatter("up").format(record_of("a\nERROR b\x1b[0m é")).splitlines()
    assert first.endswith(rf"WARNING up: no: a\nERROR b\x1b[0m é request=cmpl-1 room={2**63 - 1}")
    assert second.startswith("Traceback")


def test_a_json_line_holds_its_fields_and_its_traceback():
    (text,) = JsonFormatter("up").format(record_of('"\n\udcff')).splitlines()
    line = json.loads(text)
    assert line.pop("exception").endswith("ValueError: boom")
    assert line.pop("time").endswith("Z")
    assert line == {
        "level": "warning",
        "service": "up",
        "logger": "kvrelay.test",
        "message": 'no: "\n\\udcff',
        "request": "cmpl-1",
        "room": str(2**63 - 1),
    }


def test_with_no_endpoint_tracing_loads_no_library():
    code = (
        "import sys; from kvrelay.runtime import process, settings, tracing;"
        "process.begin('frontend', settings.ServiceSettings());"
        "span = tracing.start('request', '', {}); span.end(); tracing.finish();"
        "print(repr(span.traceparent), [name for name in sys.modules if 'opentelemetry' in name])"
    )
    env = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == "'' []\n"


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        ({"ENDPOINT": "user:secret@127.0.0.1:4318"}, "OTLP_ENDPOINT must be a URL"),
        ({"TRACES_ENDPOINT": "http://127.0.0.1:port"}, "TRACES_ENDPOINT must be a URL"),
        ({"ENDPOINT": "http://127.0.0.1:4317", "PROTOCOL": "grpc"}, "PROTOCOL is 'grpc'"),
    ],
)
def test_an_exporter_that_could_never_work_stops_the_start(monkeypatch, variables, named):
    for suffix, value in variables.items():
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{suffix}", value)
    with pytest.raises(StartupError, match=named) as raised:
        tracing.configure("frontend", "frontend-1")
    assert "secret" not in str(raised.value)
