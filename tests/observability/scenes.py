"""Things that happen to a cluster, for tests to look at afterwards."""

from harness.cluster import frozen
from harness.requests import ENDLESS, NAN_TOKEN, prompt
from harness.streams import Stream
from harness.waiting import wait_until

ADMIN_KEY, API_KEY = "root-key", "client-kéy"
MODEL = "<img src=x onerror=alert(1)>"
DECODE_SEATS = 4
PATIENT = {"heartbeat_timeout_s": 3}
"""Tests count rooms exactly, so a busy machine must not cause a retry."""


def start_services(cluster, key=None, frontend_options=None, decode_options=None):
    prefill = cluster.start("prefill", **PATIENT)
    decode = cluster.start("decode", **PATIENT, **decode_options or {})
    # Even their shortest prompts are to show on all three services.
    endpoint = cluster.frontend(key, disaggregate="always", **PATIENT, **frontend_options or {})
    endpoint.prefill, endpoint.decode = prefill, decode
    endpoint.wait_for_pools(prefill=1, decode=1)
    return endpoint


def retry_then_abort(endpoint):
    """Freeze decode under a stream, let it resume, and delete it. Return its id and two rooms."""

    def subrequest():
        return endpoint.record(stream.id)["subrequests"][0]

    with Stream(endpoint, **ENDLESS, prompt=prompt(40)) as stream:
        stream.read(3)
        first = subrequest()["room"]
        with frozen([endpoint.decode.pid]):
            wait_until(lambda: subrequest()["room"] != first, "a retry")
        wait_until(lambda: subrequest()["state"] == "decoding", "the answer to resume")
        endpoint.http.delete(f"/v1/requests/{stream.id}").raise_for_status()
        return stream.id, first, subrequest()["room"]


def fail(endpoint):
    """Send a request that gets NaN logits, and return its id."""
    reply = endpoint.http.post("/v1/completions", json={"prompt": [5, NAN_TOKEN]})
    assert reply.json()["error"]["code"] == "generation_failed"
    return reply.headers["x-request-id"]
