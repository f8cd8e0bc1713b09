"""More load than a small cluster can hold."""

import asyncio
import json
import resource
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest

from harness.cluster import Cluster, frozen
from harness.requests import ANY, ENDLESS, SAMPLED, prompt
from harness.streams import Stream, answer_of
from harness.waiting import wait_until
from tests.support.tiers import exhaustive

PENDING = "kvrelay_pending_choices"
SHORT_STREAM = {"prompt": "a", "max_tokens": 5, "stream": True, **ANY}

pytestmark = pytest.mark.xdist_group("pools")


@pytest.fixture(scope="module")
def _small(tmp_path_factory, tiny_model, empty_database):
    folder = tmp_path_factory.mktemp("small")
    with Cluster(folder, model=tiny_model, redis_url=empty_database()) as cluster:
        cluster.start("prefill", kv_blocks=24)
        decode = cluster.start("decode", kv_blocks=24, max_waiting=320)
        front = cluster.frontend(max_pending=300)
        front.wait_for_pools(prefill=1, decode=1)
        front.cluster, front.decode = cluster, decode
        yield front


@pytest.fixture
def small(_small):
    """Workers with 384 tokens of KV each, behind a frontend that holds 300 choices."""
    _small.wait_for_pools(prefill=1, decode=1)
    yield _small
    _small.wait_until_idle()


def test_a_pool_far_too_small_preempts_and_gives_the_same_answers(small, pools):
    prompts = [prompt(length) for length in range(5, 125, 10)]
    request = SAMPLED | {"prompt": prompts, "n": 3, "max_tokens": 200}

    assert answer_of(small.complete(**request)) == answer_of(pools.complete(**request))
    assert small.decode.metric("kvrelay_preemptions_total") > 0


@pytest.mark.parametrize(
    "request_", [{"prompt": prompt(400)}, {"max_tokens": 400}, {"prompt": prompt(100), "n": 20}]
)
def test_a_request_that_could_never_fit_is_a_400(small, request_):
    reply = small.http.post("/v1/completions", json={"prompt": "a", "stream": True} | request_)

    assert reply.status_code == 400
    assert "KV blocks" in reply.json()["error"]["message"]


def test_only_a_context_that_fits_is_offered_and_the_worker_says_why(small):
    assert small.http.get("/v1/models").json()["data"][0]["max_model_len"] == 384
    assert small.complete(prompt=prompt(380), max_tokens=4, **ANY)["usage"]["total_tokens"] == 384
    assert "holds 384 tokens" in small.decode.log and "--kv-blocks 2048" in small.decode.log


async def _streams(front, count, statuses):
    async def stream(http):
        body = {"prompt": prompt(20), "max_tokens": 10, "stream": True, **ANY}
        async with http.post("/v1/completions", json=body) as reply:
            text = await reply.text()
        if reply.status == 429:
            assert int(reply.headers["Retry-After"]) > 0
        else:
            assert text.count('"choices"') == 10 and text.endswith("data: [DONE]\n\n"), text
        statuses[reply.status] += 1

    async with aiohttp.ClientSession(front.url, connector=aiohttp.TCPConnector(limit=0)) as http:
        await asyncio.gather(*(stream(http) for _ in range(count)))


@pytest.mark.parametrize(("name", "served"), [exhaustive("pools", 1000), ("small", 300)])
def test_a_thousand_streams_are_each_served_or_refused(request, name, served):
    front, statuses = request.getfixturevalue(name), Counter()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    # No stream can end while decode is stopped, so all of them are open at once.
    with ThreadPoolExecutor() as threads, frozen([w["pid"] for w in front.workers("decode")]):
        crowd = threads.submit(asyncio.run, _streams(front, 1000, statuses))
        wait_until(lambda: front.metric(PENDING) + statuses[429] == 1000, "all to arrive")
    crowd.result()

    assert statuses == Counter({200: served, 429: 1000 - served})
    wait_until(lambda: front.metric(PENDING) == 0, "every stream to be released")


def test_a_batch_fills_neither_the_frontend_nor_a_queue_and_changes_no_answer(small, pools):
    # These take turns, as each comes to need the whole pool. One batch may pass --max-pending.
    body = {"prompt": [prompt(190) for _ in range(600)], "max_tokens": 190, **ANY}
    request = SAMPLED | {"prompt": prompt(40), "max_tokens": 20}

    with Stream(small, **body):
        wait_until(lambda: small.workers("decode")[0]["waiting"] > 50, "a queue")
        assert answer_of(small.complete(**request)) == answer_of(pools.complete(**request))
        assert small.metric(PENDING) > 300 and small.workers("decode")[0]["state"] == "ready"


def test_a_tenant_over_its_rate_gets_429_and_its_tokens_are_counted_by_name(small):
    tenant = "name=search key=first-secret requests_per_min=1"
    front = small.cluster.frontend(tenant=tenant, api_key="second-secret")
    wait_until(lambda: front.http.get("/ready").is_success, "the pools")

    def ask(key):
        body, headers = SHORT_STREAM | {"priority": -1}, {"x-api-key": key}
        return front.http.post("/v1/completions", json=body, headers=headers)

    replies = [ask(key) for key in ["first-secret", "second-secret"] * 2]

    assert [reply.status_code for reply in replies] == [200, 200, 429, 200]
    assert 1 < int(replies[2].headers["Retry-After"]) <= 60
    counted = 'kvrelay_tenant_generated_tokens_total{{tenant="{}"}}'
    assert [front.metric(counted.format(name)) for name in ("search", "key-1")] == [5, 10]
    assert "secret" not in front.http.get("/metrics").text
    front.service.kill()


def test_a_client_that_stops_reading_is_cut_off_and_others_are_served(pools):
    failed = 'kvrelay_requests_total{state="failed"}'
    before = pools.metric(failed)
    body = json.dumps({"prompt": prompt(10), "n": 16, "logprobs": 5, "stream": True, **ENDLESS})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"

    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", pools.service.port))
        connection.sendall((head + body).encode())

        def cut_off():
            pools.complete(prompt=prompt(10), max_tokens=5, **ANY)
            return pools.metric(failed) > before

        wait_until(cut_off, "the request to be ended", timeout_s=200)
        pools.wait_until_idle()
        assert "too far behind" in pools.service.log
