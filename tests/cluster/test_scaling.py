"""Pools change under load, and no client notices."""

import contextlib
import json
import os
import signal
import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from harness.checkpoints import write_tiny_checkpoint
from harness.cluster import KVRELAY, Cluster, flags
from harness.requests import CONTEXT, NAN_TOKEN, SAMPLED, prompt
from harness.streams import Stream, answer_of
from harness.waiting import wait_until

REQUESTS = [
    SAMPLED | {"prompt": prompt(length, seed=length), "max_tokens": tokens, "n": n}
    for length, tokens, n in [(40, 200, 1), (300, 30, 2), (700, 5, 1)]
]


class Clients(contextlib.AbstractContextManager):
    """Each streams its request over and over. Any failure fails the test."""

    def __init__(self, endpoint, requests=REQUESTS):
        self.answers = [[] for _ in requests]
        self._stop = threading.Event()
        self._threads = ThreadPoolExecutor(len(requests))
        self._loops = [
            self._threads.submit(self._loop, endpoint, request, answers)
            for request, answers in zip(requests, self.answers, strict=True)
        ]

    def _loop(self, endpoint, request, answers):
        while not self._stop.is_set():
            # Else the caches would keep each request on the workers that first had it.
            body = (request() if callable(request) else request) | {"cache_salt": uuid.uuid4().hex}
            with Stream(endpoint, **body) as stream:
                answers.append(stream.answer())

    def wait_for_a_round(self):
        """Until each client has the answer to a request that it sent after this call."""
        counts = [len(answers) + 2 for answers in self.answers]

        def done():
            for loop in self._loops:
                if loop.done():
                    loop.result()
            return all(len(a) >= count for a, count in zip(self.answers, counts, strict=True))

        wait_until(done, "every client to be answered")

    def __exit__(self, *error):
        self._stop.set()
        self._threads.shutdown()
        for loop in self._loops:
            loop.result()


def kvrelay(command, endpoint, **options):
    words = [*KVRELAY, command, *flags(url=endpoint.url, **options)]
    clean = {name: value for name, value in os.environ.items() if "KVRELAY_" not in name}
    return subprocess.run(words, capture_output=True, text=True, env=clean, timeout=200)


def answers(endpoint):
    return [answer_of(endpoint.complete(**request)) for request in REQUESTS]


@pytest.mark.exhaustive
def test_a_local_cluster_grows_and_shrinks_with_no_failed_or_changed_answer(tmp_path, tiny_model):
    with Cluster(tmp_path, model=tiny_model) as cluster:
        up = cluster.up(key="admin", admin_key="admin", max_decode=2)
        expected = answers(up)
        refused = kvrelay("scale", up, prefill=2)
        assert refused.returncode == 1 and "--admin-key" in refused.stderr
        refused = kvrelay("scale", up, prefill=2, decode=3, admin_key="admin")
        assert refused.returncode == 1 and "3 is above --max-decode" in refused.stderr
        assert up.http.get("/pools").json()["pools"]["prefill"]["desired"] == 1

        with Clients(up) as clients:
            grown = kvrelay("scale", up, prefill=2, decode=2, wait=True, admin_key="admin")
            assert grown.returncode == 0, grown.stderr
            workers = up.workers()
            assert [worker["state"] for worker in workers] == ["ready"] * 4
            wait_until(lambda: all(w["work"]["steps"] for w in up.workers()), "all to have worked")
            shrunk = kvrelay("scale", up, prefill=1, decode=1, wait=True, admin_key="admin")
            assert shrunk.returncode == 0, shrunk.stderr
            up.wait_for_pools(prefill=1, decode=1)
            clients.wait_for_a_round()
            emptied = kvrelay("scale", up, prefill=0, wait=True, admin_key="admin")
            assert emptied.returncode == 0, emptied.stderr
            clients.wait_for_a_round()
            assert up.http.get("/ready").status_code == 200

        for seen, answer in zip(clients.answers, expected, strict=True):
            assert seen == [answer] * len(seen)
        assert up.service.log.count(": draining ") == 3 and "restarting" not in up.service.log
        wait_until(lambda: sum(psutil.pid_exists(w["pid"]) for w in workers) == 1, "three to exit")
        up.wait_until_idle()


def test_up_with_autoscale_follows_its_load(tmp_path, tiny_model):
    with Cluster(tmp_path, model=tiny_model) as cluster:
        # No machine meets this target, so any steady stream of prompts calls for a second worker.
        up = cluster.up(
            autoscale=True,
            ttft_target_s=1e-4,
            max_prefill=2,
            max_decode=1,
            startup_s=2,
            interval_s=0.3,
        )
        with Clients(up, [lambda: SAMPLED | {"prompt": prompt(4000), "max_tokens": 2}] * 2):
            up.service.wait_for_log(r"resized prefill from 1 to 2: prompts keep .* workers busy")
            up.wait_for_pools(prefill=2, decode=1)
        up.service.wait_for_log(r"resized prefill from 2 to 1: it is idle")
        up.wait_for_pools(prefill=1, decode=1)


def test_a_cluster_rolls_to_other_weights_and_back_with_no_failed_or_mixed_answer(
    cluster, tiny_model, tmp_path
):
    other_model = write_tiny_checkpoint(
        tmp_path / "other", seed=1, nan_token=NAN_TOKEN, max_position_embeddings=CONTEXT
    )

    def start(model):
        return [cluster.start(role, model=model) for role in ("prefill", "decode")]

    def roll(old, model):
        new = start(model)
        frontend.wait_for_pools(prefill=2, decode=2)
        wait_until(lambda: all(w["work"]["steps"] for w in frontend.workers()), "all to work")
        for worker in old:
            worker.send(signal.SIGTERM)
        assert [worker.process.wait(150) for worker in old] == [0, 0]
        frontend.wait_for_pools(prefill=1, decode=1)
        clients.wait_for_a_round()
        return new

    workers = start(tiny_model)
    frontend = cluster.frontend()
    frontend.wait_for_pools(prefill=1, decode=1)
    first = answers(frontend)
    with Clients(frontend) as clients:
        workers = roll(workers, other_model)
        second = answers(frontend)
        roll(workers, tiny_model)

    for seen, one, other in zip(clients.answers, first, second, strict=True):
        assert one != other and other in seen and seen[-1] == one
        assert all(answer in (one, other) for answer in seen)
    frontend.wait_until_idle()


def test_status_shows_the_pools_as_a_table_and_as_json(pools):
    status = json.loads(kvrelay("status", pools, json=True).stdout)
    rows = [line.split() for line in kvrelay("status", pools).stdout.splitlines()]

    assert (status["controller"], status["mode"]) == ("up", "manual")
    for role in ("prefill", "decode"):
        assert (status["pools"][role]["desired"], status["pools"][role]["ready"]) == (2, 2)
        assert [role, "2", "2", "0"] in [row[:4] for row in rows]
    assert len(status["workers"]) == 4
    for worker in status["workers"]:
        assert [worker["id"], "ready", str(worker["pid"])] in [row[:3] for row in rows]


@pytest.mark.exhaustive
def test_status_watches_until_it_is_interrupted(pools):
    # The URL as an OpenAI client is given it, less its scheme.
    url = pools.url.removeprefix("http://") + "/v1/"
    words = [*KVRELAY, "status", *flags(url=url, watch=True, json=True)]
    # A shell starts a background job, and so perhaps this test, with SIGINT ignored.
    words = ["env", "--default-signal=INT", *words]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as watch:
        try:
            lines = [json.loads(watch.stdout.readline()) for _ in range(2)]
        finally:
            watch.send_signal(signal.SIGINT)
        assert watch.wait(60) == 0

    assert [line["pools"]["decode"]["ready"] for line in lines] == [2, 2]


@pytest.mark.parametrize(
    "body",
    [
        {},
        {"prefill": -1},
        {"decode": 0},
        {"decode": 1.5},
        {"decode": True},
        {"decode": 1, "prefil": 1},
    ],
)
def test_a_bad_size_is_refused(pools, body):
    assert pools.http.put("/pools", json=body).status_code == 400
    assert pools.http.get("/pools").json()["pools"]["decode"]["desired"] == 2
