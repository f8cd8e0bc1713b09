"""Services come and go, Redis among them."""

import signal

import pytest
from redis import Redis

from harness.checkpoints import write_tiny_checkpoint
from harness.cluster import Cluster, frozen
from harness.ports import free_port
from harness.redis_server import LocalRedis
from harness.requests import ANY, ENDLESS, SAMPLED, prompt
from harness.streams import Stream, answer_of
from harness.waiting import wait_until
from kvrelay.state.store import PREFIX

REQUEST = SAMPLED | {"prompt": prompt(100, seed=1), "max_tokens": 40, "n": 2}


@pytest.fixture(scope="module")
def site(tmp_path_factory, tiny_model):
    """One worker of each kind and a frontend, on a Redis that tests may stop."""
    folder = tmp_path_factory.mktemp("membership")
    with LocalRedis() as redis, Cluster(folder, model=tiny_model, redis_url=redis.url) as site:
        site.prefill = site.start("prefill")
        site.start("decode")
        site.redis, site.front = redis, site.frontend()
        site.front.wait_for_pools(prefill=1, decode=1)
        yield site


@pytest.fixture
def other(site):
    """A second frontend."""
    other = site.frontend()
    other.wait_for_pools(prefill=1, decode=1)
    yield other
    other.service.kill()
    site.front.wait_until_idle()


def state_at(front, request_id):
    return front.http.get(f"/v1/requests/{request_id}").json().get("state")


def test_any_frontend_shows_and_aborts_any_request(site, other):
    with Stream(site.front, prompt=prompt(10), **ENDLESS) as stream:
        wait_until(lambda: state_at(other, stream.id) == "decoding", "the record")
        assert other.http.delete(f"/v1/requests/{stream.id}").json()["state"] == "aborted"
        stream.read()

    assert [error["code"] for error in stream.errors] == ["aborted"]
    assert other.http.get("/v1/requests/cmpl-unknown").status_code == 404


def test_a_dead_frontend_s_requests_are_freed_and_end_as_failed(site, other):
    with Stream(other, prompt=[prompt(10), prompt(10)], n=8, **ENDLESS) as stream:
        wait_until(lambda: state_at(site.front, stream.id) == "decoding", "the record")
        other.service.kill()

    wait_until(lambda: state_at(site.front, stream.id) == "failed", "the record to fail")
    reasons = [each["reason"] for each in site.front.record(stream.id)["subrequests"]]
    assert reasons == ["its frontend was lost"] * 2


def test_a_frontend_finishes_its_streams_on_sigterm(site, other):
    request = REQUEST | {"max_tokens": 1500}

    with Stream(other, **request) as stream:
        stream.read(5)
        other.service.send(signal.SIGTERM)
        assert stream.answer() == answer_of(site.front.complete(**request))

    assert other.service.process.wait(60) == 0


def test_requests_go_on_without_redis_and_records_return_with_it(site):
    expected = answer_of(site.front.complete(**REQUEST))

    with Stream(site.front, prompt=prompt(10), **ENDLESS) as stream:
        stream.read(5)
        site.redis.stop()
        site.front.service.wait_for_log("going on with the known workers")
        # With a new salt nothing is cached, so it takes a handoff.
        assert answer_of(site.front.complete(**REQUEST, cache_salt="no Redis")) == expected
        assert site.front.http.get("/ready").status_code == 200
        assert site.front.http.get("/v1/requests/cmpl-unknown").status_code == 503
        pool = site.front.http.get("/pools").json()["pools"]["decode"]
        assert pool["ready"] == 1 and "Redis" in pool["reason"]
        site.redis.start()

        # A new frontend can know only what has been written again.
        newcomer = site.frontend()
        newcomer.wait_for_pools(prefill=1, decode=1)
        wait_until(lambda: state_at(newcomer, stream.id) == "decoding", "the record")
        assert not stream.read(50).errors
    newcomer.service.kill()
    site.front.wait_until_idle()


def test_requests_do_not_wait_for_a_redis_that_hangs(site):
    expected = answer_of(site.front.complete(**REQUEST))
    outages = site.front.service.log.count("going on with the known workers")

    with frozen([site.redis.process.pid]):
        while site.front.service.log.count("going on with the known workers") == outages:
            assert answer_of(site.front.complete(**REQUEST)) == expected
        answer = site.front.complete(**REQUEST, cache_salt="hung Redis")

    assert answer_of(answer) == expected
    with Redis.from_url(site.redis.url) as client:
        wait_until(lambda: client.exists(f"{PREFIX}request:{answer['id']}"), "the late record")


def test_a_deadline_is_final_and_frees_the_workers(site):
    hasty = site.frontend(request_timeout_s=1)
    hasty.wait_for_pools(prefill=1, decode=1)

    reply = hasty.http.post("/v1/completions", json={"prompt": [prompt(9)] * 2, **ENDLESS})

    assert (reply.status_code, reply.json()["error"]["code"]) == (504, "deadline_exceeded")
    for each in hasty.record(reply.headers["x-request-id"])["subrequests"]:
        assert (each["state"], each["attempt"]) == ("failed", 1)
        assert "deadline" in each["reason"]
    hasty.wait_until_idle()
    hasty.service.kill()


def test_workers_join_with_other_settings_and_give_the_same_bits(site):
    request = REQUEST | {"prompt": [prompt(100), prompt(100)]}
    expected = answer_of(site.front.complete(**request, cache_salt="before"))["choices"]

    odd = {"threads": 3, "max_num_batched_tokens": 7}
    joiners = [site.start(role, **odd) for role in ("prefill", "decode")]
    site.front.wait_for_pools(prefill=2, decode=2)
    answer = site.front.complete(**request)

    assert answer_of(answer)["choices"] == expected
    subrequests = site.front.record(answer["id"])["subrequests"]
    assert len({each[role] for each in subrequests for role in ("prefill", "decode")}) == 4
    for worker in joiners:
        worker.kill()
    site.front.wait_for_pools(prefill=1, decode=1)


def test_workers_with_other_weights_or_blocks_are_never_paired(site, tmp_path):
    expected = answer_of(site.front.complete(**REQUEST))
    weights = write_tiny_checkpoint(tmp_path, seed=1, max_position_embeddings=32768)

    strangers = [site.start("decode", model=weights), site.start("decode", block_size=32)]
    site.front.wait_for_pools(prefill=1, decode=3)

    # With a new salt, no cache draws it to the right worker.
    for salt in ("a", "b", "c", "d"):
        assert answer_of(site.front.complete(**REQUEST, cache_salt=salt)) == expected
    for stranger in strangers:
        assert stranger.metric("kvrelay_kv_transfer_bytes_total") == 0
        stranger.kill()
    site.front.wait_for_pools(prefill=1, decode=1)


@pytest.mark.exhaustive
def test_a_worker_restarted_at_its_address_is_paired_again(site):
    """The frontend has no Redis here: all that it knows of a worker is the address."""
    port = free_port()
    first = site.start("decode", redis_url=None, control_port=port)
    addresses = f"{site.prefill.control_address},tcp://127.0.0.1:{port}"
    front = site.frontend(redis_url=None, worker_address=addresses, pool_wait_s=200)
    front.wait_for_pools(prefill=1, decode=1)
    request = REQUEST | {"max_tokens": 1500}

    with Stream(front, **request) as stream:
        stream.read(20)
        first.kill()
        second = site.start("decode", redis_url=None, control_port=port)
        answer = stream.answer()

    assert front.record(stream.id)["subrequests"][0]["decode"] == second.id != first.id
    assert answer == answer_of(site.front.complete(**request))
    assert site.prefill.process.poll() is None
    front.wait_until_idle()
    for service in (front.service, second):
        service.kill()


def test_a_frontend_with_no_workers_is_healthy_but_not_ready(cluster):
    front = cluster.frontend(pool_wait_s=0.3)

    reply = front.http.post("/v1/completions", json={"prompt": "a", "stream": True, **ANY})

    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "no_workers")
    assert [front.http.get(path).status_code for path in ("/health", "/ready")] == [200, 503]
