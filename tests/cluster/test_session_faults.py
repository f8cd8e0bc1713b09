"""A piece is applied whole or not at all, and in its turn, whatever fails around it."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
import redis

from harness.redis_server import LocalRedis
from harness.requests import ANY, ENDLESS, SAMPLED, prompt
from harness.streams import answer_of
from harness.waiting import wait_until
from kvrelay.state.sessions import MAX_QUEUED_PIECES
from tests.cluster.sessions import Session, error_of, generated_ids

LONG = SAMPLED | {"max_tokens": 2500}


@pytest.fixture
def database(pools):
    with redis.Redis.from_url(pools.redis_url, decode_responses=True) as client:
        yield client


@pytest.fixture
def frontend(cluster, pools, database):
    """Start another frontend for the workers of `pools`. By default it shares their Redis."""

    def start(redis_url=pools.redis_url, **options):
        addresses = database.mget([f"kvrelay:v1:worker:{w['id']}" for w in pools.workers()])
        endpoint = cluster.frontend(
            redis_url=redis_url, worker_address=",".join(filter(None, addresses)), **options
        )
        endpoint.wait_for_pools(prefill=2, decode=2)
        return endpoint

    return start


def started(endpoint, **options):
    session = Session(endpoint, **options)
    session.send(prompt=prompt(40), max_tokens=20, **ANY)
    return session, session.token_ids()


def wait_for_queue(database, session, length):
    key = f"kvrelay:v1:session-queue:{session.id}"
    wait_until(lambda: database.llen(key) == length, f"a queue of {length}")


def test_a_disconnect_or_an_abort_takes_the_piece_back(pools):
    session, before = started(pools)

    with session.stream(prompt=[5], **ENDLESS) as stream:
        stream.read(5)
        assert session.token_ids() == before
    with session.stream(prompt=[6], **ENDLESS) as stream:
        pools.http.delete(f"/v1/requests/{stream.read(5).id}")
        assert [error["code"] for error in stream.read().errors] == ["aborted"]
    session.send(prompt=[7], max_tokens=0)

    assert session.token_ids() == [*before, 7]


def test_a_client_that_leaves_an_unstreamed_piece_running_or_queued(pools, database):
    session, before = started(pools)
    body = json.dumps(ENDLESS | {"prompt": [5]})
    head = f"POST {session.path}/input HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n"
    address = ("127.0.0.1", urlsplit(pools.url).port)

    with socket.create_connection(address) as running:
        running.sendall((head + body).encode())
        wait_for_queue(database, session, 1)
        with socket.create_connection(address) as queued:
            queued.sendall((head + body).encode())
            wait_for_queue(database, session, 2)
        wait_for_queue(database, session, 1)
    wait_for_queue(database, session, 0)

    assert session.token_ids() == before


def test_pieces_queue_in_order_across_frontends_up_to_a_bound(pools, frontend, database):
    session, before = started(pools)
    endpoints = [pools, frontend()]
    ways = [session.through(endpoint) for endpoint in endpoints]
    tokens = list(range(10, 9 + MAX_QUEUED_PIECES))

    with ThreadPoolExecutor(MAX_QUEUED_PIECES) as threads:
        with session.stream(prompt=[5], **ENDLESS):
            replies = []
            for token in tokens:
                replies.append(threads.submit(ways[token % 2].send, prompt=[token], max_tokens=0))
                wait_for_queue(database, session, 1 + len(replies))
            for way in ways:
                assert error_of(way.post(prompt=[6])) == (429, "session_busy")
        answers = [reply.result() for reply in replies]

    assert session.token_ids() == before + tokens
    # Both frontends knew which worker has the context.
    served = [
        endpoints[token % 2].record(answer["id"])["subrequests"][0]
        for token, answer in zip(tokens, answers, strict=True)
    ]
    assert {(each["prefill"], each["decode"]) for each in served} == {(None, served[0]["decode"])}


def test_deleting_a_session_ends_its_running_and_queued_pieces(pools, database):
    session, _ = started(pools)

    with ThreadPoolExecutor() as threads, session.stream(prompt=[5], **ENDLESS) as stream:
        queued = threads.submit(session.post, prompt=[6])
        wait_for_queue(database, session, 2)
        pools.http.delete(session.path).raise_for_status()

        assert [error["code"] for error in stream.read().errors] == ["session_not_found"]
        assert error_of(queued.result()) == (404, "session_not_found")
    assert database.keys(f"*{session.id}") == []


def test_a_frozen_or_killed_frontend_commits_nothing(pools, frontend):
    victim = frontend()
    session, before = started(victim)
    survivor = session.through(pools)

    with session.stream(prompt=[5], **ENDLESS) as stream:
        stream.read(5)
        victim.service.send(signal.SIGSTOP)
        survivor.send(prompt=[6], max_tokens=0)
        victim.service.send(signal.SIGCONT)
        assert [error["code"] for error in stream.read().errors] == ["piece_superseded"]
    assert session.token_ids() == [*before, 6]

    victim.wait_for_pools(prefill=2, decode=2)
    with session.stream(prompt=[7], **ENDLESS) as stream:
        stream.read(5)
        victim.service.kill()
    answer = answer_of(survivor.send(prompt=[8], **SAMPLED))
    assert answer == answer_of(pools.complete(prompt=[*before, 6, 8], **SAMPLED))


@pytest.mark.exhaustive
def test_an_outage_of_redis_is_a_503_and_its_loss_a_404(frontend):
    with LocalRedis() as server:
        endpoint = frontend(redis_url=server.url)
        session, _ = started(endpoint)

        with session.stream(prompt=[5], **LONG) as stream:
            server.stop()
            *chunks, error, done = stream.read().events
        assert (error["error"]["code"], done) == ("piece_unconfirmed", "[DONE]")
        assert {chunk["choices"][0]["finish_reason"] for chunk in chunks} == {None}
        created, deleted = endpoint.http.post("/v1/sessions"), endpoint.http.delete(session.path)
        for reply in (session.post(prompt=[6]), session.get(), created, deleted):
            assert error_of(reply) == (503, "redis_unavailable")

        server.start()
        assert error_of(session.post(prompt=[6])) == (404, "session_not_found")
        assert len(started(endpoint)[1]) == 60


def test_a_piece_restarts_the_ttl_and_a_read_does_not(pools, database):
    session, _ = started(pools)
    key = f"kvrelay:v1:session:{session.id}"
    wait_for_queue(database, session, 0)
    database.expire(key, 500)

    session.token_ids()
    assert database.ttl(key) <= 500
    session.send(prompt=[5], max_tokens=0)
    assert database.ttl(key) > 3000


def test_a_session_that_cannot_be_continued_says_why(pools, database):
    session, _ = started(pools)
    key = f"kvrelay:v1:session:{session.id}"
    stored = json.loads(database.get(key))

    for value, cause in [
        (json.dumps(stored | {"vocabulary": "0"}), "another vocabulary"),
        (json.dumps({"version": 2, "token_ids": "elsewhere"}), "format 2"),
        (json.dumps(stored)[:-9], "damaged"),
    ]:
        database.set(key, value)
        reply = session.post(prompt=[5])
        assert error_of(reply) == (409, "session_incompatible")
        assert cause in reply.text
        assert database.get(key) == value
    pools.http.delete(session.path).raise_for_status()


def test_sessions_work_without_redis(frontend):
    endpoint = frontend(redis_url=None)
    session, before = started(endpoint)

    with ThreadPoolExecutor() as threads:
        with session.stream(prompt=[5], **ENDLESS):
            queued = threads.submit(session.send, prompt=[6], **SAMPLED)
        answer = answer_of(queued.result())

    assert answer == answer_of(endpoint.complete(prompt=[*before, 6], **SAMPLED))


def test_decode_workers_killed_in_and_between_pieces_change_nothing(pools, tiny_model):
    session, before = started(pools)
    pids = {worker["id"]: worker["pid"] for worker in pools.workers()}

    def served(request_id):
        return pools.record(request_id)["subrequests"][0]

    with session.stream(prompt=[5], **LONG) as stream:
        os.kill(pids[served(stream.id)["decode"]], signal.SIGKILL)
        interrupted = stream.answer()
    assert served(stream.id)["attempt"] > 1
    whole = pools.complete(prompt=[*before, 5], **LONG)
    assert interrupted == answer_of(whole)

    context = [*before, 5, *generated_ids(tiny_model, whole), 6]
    expected = answer_of(pools.complete(prompt=context, **SAMPLED))
    pids |= {worker["id"]: worker["pid"] for worker in pools.workers()}
    os.kill(pids[served(stream.id)["decode"]], signal.SIGKILL)
    assert answer_of(session.send(prompt=[6], **SAMPLED)) == expected
