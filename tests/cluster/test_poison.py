"""Requests that kill or hang the worker that computes them, or exhaust its memory."""

import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from harness.cluster import Cluster
from harness.requests import SAMPLED, prompt
from harness.streams import Stream, answer_of
from harness.waiting import wait_until
from kvrelay.worker.service import EXIT_FOR_RESTART
from tests.cluster import sabotaged


@pytest.fixture(scope="module")
def site(tmp_path_factory, tiny_model, empty_database):
    folder = tmp_path_factory.mktemp("poison")
    with Cluster(folder, model=tiny_model, redis_url=empty_database()) as site:
        site.start("decode")
        site.front = site.frontend(pool_wait_s=200, disaggregate="always")
        yield site


def fill_prefill_pool(site, size):
    """Return its workers. Nothing restarts them."""

    def alive():
        return [s for s in site.services if s.command == "prefill" and s.process.poll() is None]

    for _ in range(size - len(alive())):
        site.start("prefill", program=[sys.executable, "-P", sabotaged.__file__], step_timeout_s=3)
    site.front.wait_for_pools(prefill=size, decode=1)
    return alive()


def test_a_request_that_kills_workers_takes_neither_the_pool_nor_its_neighbours(site):
    workers = fill_prefill_pool(site, 4)
    request = SAMPLED | {"prompt": [prompt(30) for _ in range(8)], "max_tokens": 10}
    expected = answer_of(site.front.complete(**request))

    with ThreadPoolExecutor() as threads:
        body = {"prompt": [sabotaged.FATAL_TOKEN]}
        poison = threads.submit(site.front.http.post, "/v1/completions", json=body)
        while not poison.done():
            assert answer_of(site.front.complete(**request)) == expected

    reply = poison.result()
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "attempts_exhausted")
    assert reply.headers["x-should-retry"] == "false"
    assert sum(worker.process.poll() is not None for worker in workers) == 3
    assert site.front.metric("kvrelay_retries_total") > 2, "no neighbour was hit"
    assert answer_of(site.front.complete(**request)) == expected
    site.front.wait_until_idle()


def test_a_request_that_fits_no_workers_memory_gets_a_few_attempts_and_harms_nobody(site):
    (worker,) = fill_prefill_pool(site, 1)
    body = {"prompt": [sabotaged.HUNGRY_TOKEN, *prompt(30)]}

    error = site.front.http.post("/v1/completions", json=body).json()["error"]

    assert error["code"] == "attempts_exhausted"
    assert "attempt 3: a worker ran out of memory" in error["message"]
    assert "ran out of memory, and runs in parts" in worker.log and worker.process.poll() is None
    site.front.wait_until_idle()


def test_a_stuck_worker_fails_its_health_check_loses_its_work_and_exits(site):
    (worker,) = fill_prefill_pool(site, 1)
    health = f"{worker.probe_url}/health"
    request = SAMPLED | {"prompt": [sabotaged.STICKY_TOKEN], "max_tokens": 10}
    assert httpx.get(health, trust_env=False).status_code == 200

    with Stream(site.front, **request) as stream:
        wait_until(lambda: httpx.get(health, trust_env=False).status_code == 503, "a 503")
        site.start("prefill")
        answer = stream.answer()

    assert f"{worker.id} is stuck" in site.front.service.log
    assert worker.process.wait(60) == EXIT_FOR_RESTART
    assert answer == answer_of(site.front.complete(**request))
    site.front.wait_until_idle()
