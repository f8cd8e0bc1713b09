"""The spans and JSON logs that a cluster leaves behind."""

import json
import signal
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from harness.cluster import Cluster
from harness.requests import ANY, prompt
from tests.observability import scenes

TRACE, UNSAMPLED_TRACE, CLIENT_SPAN = "ab" * 16, "cd" * 16, "12" * 8
SECRET_PROMPT = "the quick brown fox"


@dataclass
class Span:
    service: str
    name: str
    trace: str
    id: str
    parent: str
    attributes: dict
    events: list
    error: str


def as_dict(attributes):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in attributes}


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        if self.path == "/v1/traces":
            for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
                self.server.spans += [
                    Span(
                        as_dict(batch.resource.attributes)["service.name"],
                        span.name,
                        span.trace_id.hex(),
                        span.span_id.hex(),
                        span.parent_span_id.hex(),
                        as_dict(span.attributes),
                        [event.name for event in span.events],
                        span.status.message,
                    )
                    for scope in batch.scope_spans
                    for span in scope.spans
                ]
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def story(tmp_path_factory, tiny_model, empty_database):
    """A few requests, after which every service is stopped. Only that sends the spans."""
    receiver = ThreadingHTTPServer(("127.0.0.1", 0), Receiver)
    receiver.spans = []
    threading.Thread(target=receiver.serve_forever, daemon=True).start()
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f" http://127.0.0.1:{receiver.server_port}/\n",
        "OTEL_BSP_SCHEDULE_DELAY": "3600000",
        "NO_PROXY": "127.0.0.1",
    }
    options = {"redis_url": empty_database(), "log_format": "json", "log_level": "debug"}
    folder = tmp_path_factory.mktemp("traced")
    with receiver, Cluster(folder, model=tiny_model, env=env, **options) as cluster:
        front = scenes.start_services(cluster)

        def send(traceparent, prompt):
            body = ANY | {"prompt": prompt, "max_tokens": 4}
            reply = front.http.post(
                "/v1/completions", json=body, headers={"traceparent": traceparent}
            )
            return reply.raise_for_status().json()["id"]

        told = SimpleNamespace(spans=receiver.spans)
        told.batch = send(f"00-{TRACE}-{CLIENT_SPAN}-01", [prompt(40), prompt(40)])
        told.rooms = [each["room"] for each in front.record(told.batch)["subrequests"]]
        told.unsampled = send(f"00-{UNSAMPLED_TRACE}-{CLIENT_SPAN}-00", prompt(10))
        told.garbled = send("00-nonsense", SECRET_PROMPT)
        told.failed = scenes.fail(front)
        told.retried, told.first_room, told.last_room = scenes.retry_then_abort(front)
        front.wait_until_idle()
        for service in cluster.services:
            service.send(signal.SIGTERM)
        assert [service.process.wait(90) for service in cluster.services] == [0, 0, 0]
        receiver.shutdown()
        told.logs = {service.command: service.log for service in cluster.services}
    return told


def spans(story, name, **attributes):
    wanted = {f"kvrelay.{key}": value for key, value in attributes.items()}
    return [s for s in story.spans if s.name == name and wanted.items() <= s.attributes.items()]


def lines(story, service, **fields):
    parsed = map(json.loads, story.logs[service].splitlines())
    return [line for line in parsed if fields.items() <= line.items()]


def test_one_trace_runs_from_the_client_through_all_three_services(story):
    (request,) = spans(story, "request", request=story.batch)
    assert (request.trace, request.parent) == (TRACE, CLIENT_SPAN)
    assert request.events == ["first_token"]
    for index, room in enumerate(story.rooms):
        parts = {}
        for name, service in [("room", "frontend"), ("prefill", "prefill"), ("decode", "decode")]:
            (span,) = spans(story, name, room=room, request=story.batch, prompt_index=index)
            assert (span.service, span.trace) == (f"kvrelay-{service}", TRACE)
            assert (span.parent, span.error) == (request.id, "")
            parts[name] = {child.name for child in story.spans if child.parent == span.id}
        assert parts["prefill"] == {"queue", "compute", "send", "kv_write"}
        assert parts["decode"] == {"expect", "admit", "receive", "generate"}


def test_an_unsampled_trace_leaves_no_span_and_a_garbled_one_starts_afresh(story):
    assert not [s for s in story.spans if story.unsampled in s.attributes.values()]
    assert not [s for s in story.spans if s.trace == UNSAMPLED_TRACE]
    (request,) = spans(story, "request", request=story.garbled)
    assert request.parent == ""
    assert spans(story, "decode", request=story.garbled)[0].trace == request.trace


def test_a_retry_and_a_failure_are_errors_on_their_spans_and_an_abort_is_none(story):
    (lost,) = spans(story, "room", room=story.first_room, state="retried")
    (last,) = spans(story, "room", room=story.last_room, state="aborted")
    assert lost.error and not last.error
    assert lost.trace == last.trace
    assert (lost.events[0], lost.events[-1]) == ("queued", "decoding")
    for name in ("request", "room", "prefill"):
        assert spans(story, name, request=story.failed)[-1].error


def test_every_service_logs_json_that_names_the_request_its_room_and_its_trace(story):
    for service in story.logs:
        for index, room in enumerate(story.rooms):
            (line,) = lines(story, service, request=story.batch, prompt_index=index, room=room)
            assert line["trace_id"] == TRACE
            assert line["service"].startswith(f"{service}-")
    assert lines(story, "frontend", request=story.retried, room=story.first_room, state="retried")
    for service in ("frontend", "prefill"):
        assert lines(story, service, request=story.failed, level="warning")


def test_no_prompt_is_in_a_log_or_a_span(story):
    assert SECRET_PROMPT not in repr([story.logs, story.spans])
