"""What real workers report of their data paths, and `--refuse-tcp`."""

from pathlib import Path

import pytest

from harness.requests import ANY, prompt
from tests.support.tiers import exhaustive

TCP_ONLY = {"UCX_TLS": "tcp"}
YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")

needs_cma = pytest.mark.skipif(
    YAMA.exists() and int(YAMA.read_text()) > 1, reason="this host forbids cross-process copies"
)


def ask(front):
    return front.http.post("/v1/completions", json=ANY | {"prompt": prompt(300), "max_tokens": 9})


def path(worker, peer):
    transport = worker.wait_for_log(rf"linked to {peer.id} over ([\w+]+)")[1]
    assert worker.log.count(f"linked to {peer.id}") == 1
    return transport


@needs_cma
def test_both_ends_name_the_transport_for_each_peer(workers):
    prefill = workers.shared("prefill", 1)
    # UCX prints its choice for the first of these peers, and reuses it in silence for the second.
    for size in (1, 2):
        decode = workers.shared("decode", size)
        assert ask(workers.pair(1, size)).status_code == 200
        assert path(prefill, decode) == path(decode, prefill) == "cma"


@needs_cma
@pytest.mark.parametrize(
    ("role", "other"), [("prefill", "decode"), exhaustive("decode", "prefill")]
)
def test_a_worker_that_refuses_tcp_pairs_with_everyone_else(workers, role, other):
    strict, slow = workers.start(role, 1, refuse_tcp=True), workers.start(other, 1, env=TCP_ONLY)
    fast = workers.shared(other, 1)
    front = workers.frontend(strict, slow)

    reply = ask(front)

    assert reply.status_code == 503
    assert "--refuse-tcp is set, and KV blocks would move over TCP" in reply.text
    assert f"not pairing with {slow.id}" in strict.log
    front.wait_until_idle()
    assert not any(w["kv_bytes_sent"] or w["kv_bytes_received"] for w in front.workers())
    assert ask(workers.frontend(strict, fast)).status_code == 200
    assert path(strict, fast) == "cma"


@pytest.mark.exhaustive
def test_tcp_is_reported_as_tcp_and_a_config_alone_can_be_served(workers, model, tmp_path):
    (tmp_path / "config.json").write_bytes((model / "config.json").read_bytes())
    options = {"model": tmp_path, "load_format": "dummy", "env": TCP_ONLY}
    front = workers.cluster.up(**options, decode_tensor_parallel_size=2)

    answer = ask(front).json()

    assert answer["usage"]["completion_tokens"] == 9
    assert all(word.isdigit() for word in answer["choices"][0]["text"].split())
    front.wait_until_idle()
    for worker in front.workers():
        (link,) = worker["links"]
        assert link["transport"] == "tcp"
        assert link["bytes_per_s"] > 0
    refusal = front.http.post("/v1/completions", json={"prompt": "Hello"})
    assert refusal.status_code == 400
    assert "no tokenizer" in refusal.text


@pytest.mark.exhaustive
def test_refusing_the_only_transport_is_refused_at_the_start(workers):
    worker = workers.start("decode", 1, refuse_tcp=True, env=TCP_ONLY)
    assert worker.process.wait(90) == 1
    assert "UCX has no other transport" in worker.log
