"""Workers of several ranks, as real processes with gloo and NIXL."""

import ctypes
import os
import secrets
import shutil
import signal
import socket
from functools import partial

import psutil
import pytest
from safetensors.torch import load_file, save_file

from harness.cluster import has_ended
from harness.requests import ANY, SAMPLED, prompt
from harness.streams import Stream, answer_of
from harness.waiting import wait_until
from kvrelay.worker.service import EXIT_FOR_RESTART
from tests.support.tiers import exhaustive

# The long prompt takes several chunks, and so several writes.
GREEDY = ANY | {
    "prompt": [prompt(600, seed=1), prompt(70, seed=2)],
    "max_tokens": 12,
    "temperature": 0,
    "logprobs": 1,
}
# Two KV heads of two layers, with 16 keys and 16 values of 16 fp16 numbers.
BLOCK_BYTES = 2 * 2 * 2 * 16 * 16 * 2
PIDFD_GETFD = 438


def uncached(front, request):
    return answer_of(front.complete(**request, cache_salt=secrets.token_hex()))


def ranks_of(worker):
    worker.wait_for_log("ready at")
    return [psutil.Process(worker.pid), *psutil.Process(worker.pid).children()]


@pytest.mark.parametrize(
    ("prefill", "decode"), [(1, 2), exhaustive(2, 1), exhaustive(2, 2), (4, 2), exhaustive(2, 4)]
)
def test_any_two_sizes_match_size_1_within_rounding(workers, prefill, decode):
    front = workers.pair(prefill, decode)
    expected = uncached(workers.pair(1, 1), GREEDY)
    received = partial(workers.shared("decode", decode).metric, "kvrelay_kv_transfer_bytes_total")
    before = received()

    answer = uncached(front, GREEDY)

    for choice, reference in zip(answer["choices"], expected["choices"], strict=True):
        assert choice["tokens"] == reference["tokens"]
        assert choice["logprobs"] == pytest.approx(reference["logprobs"], abs=5e-3)
    front.wait_until_idle()
    # Decode computed neither prompt itself. Copies of a head count once.
    assert received() - before == (38 + 5) * BLOCK_BYTES


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("prefill", "decode", "cached"), [(1, 2, 96), (2, 1, 96), (2, 4, 96), (4, 2, 48)]
)
def test_an_answer_returns_unless_prefills_ranks_share_a_head(workers, prefill, decode, cached):
    sender = workers.shared("prefill", prefill, return_kv="always")
    front = workers.frontend(sender, workers.shared("decode", decode))
    request = GREEDY | {"prompt": prompt(50), "max_tokens": 47, "return_token_ids": True}
    answer = front.complete(**request)["choices"][0]["token_ids"]
    request |= {"prompt": request["prompt"] + answer + prompt(40), "max_tokens": 1}

    warm = front.complete(**request)

    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
    (choice,), (cold,) = answer_of(warm)["choices"], uncached(front, request)["choices"]
    assert choice["logprobs"] == pytest.approx(cold["logprobs"], abs=5e-3)


def test_four_ranks_give_the_same_bits_in_any_batch(workers):
    front, request = workers.pair(4, 2), SAMPLED | {"max_tokens": 12, "n": 2}
    prompts = [prompt(length, seed=length) for length in (90, 33, 300)]

    alone = uncached(front, request | {"prompt": prompts[1]})
    crowded = uncached(front, request | {"prompt": prompts})

    assert crowded["choices"][2:4] == alone["choices"]


@pytest.mark.exhaustive
def test_every_rank_follows_a_grammar(workers):
    schema = {"name": "pet", "schema": {"enum": ["cat", "dog"]}}
    reply = workers.pair(2, 2).openai.chat.completions.create(
        model=workers.pair(2, 2).openai.models.list().data[0].id,
        messages=[{"role": "user", "content": "Name a pet."}],
        response_format={"type": "json_schema", "json_schema": schema},
        max_tokens=50,
    )
    assert reply.choices[0].message.content.strip() in ('"cat"', '"dog"')


def test_ranks_listen_only_on_loopback(workers):
    for process in ranks_of(workers.shared("decode", 2)):
        listening = [c for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(signal.SIGKILL, "rank 1 died: Killed"), exhaustive(signal.SIGSTOP, "rank 1 has been silent")],
    ids=["killed", "frozen"],
)
def test_a_lost_rank_ends_its_whole_worker_and_requests_fail_over(workers, fault, cause):
    victim, spare = workers.start("decode", 2, heartbeat_timeout_s=1.5), workers.shared("decode", 2)
    front = workers.frontend(workers.shared("prefill", 2), spare, victim)
    request = SAMPLED | {"prompt": [prompt(100), prompt(100)], "max_tokens": 300}
    ranks = ranks_of(victim)
    assert len(ranks) == 2

    with Stream(front, **request) as stream:
        wait_until(lambda: victim.metric("kvrelay_kv_transfer_bytes_total"), "a handoff")
        ranks[1].send_signal(fault)
        answer = stream.answer()

    assert victim.process.wait(60) == 1
    assert f"exiting to be restarted: {cause}" in victim.log
    assert all(map(has_ended, ranks))
    assert max(each["attempt"] for each in front.record(stream.id)["subrequests"]) > 1
    assert answer == answer_of(front.complete(**request))
    front.wait_for_pools(prefill=1, decode=1)
    front.wait_until_idle()


# Python runs a `sitecustomize` on its path in every process. This one acts in the ranks after 0.
OTHER_LUCK = """
import sys

if "kvrelay.worker.ranks" in sys.orig_argv:
    from kvrelay.kernels import host_sampler as sampler

    uniform_at = sampler.uniform_at
    sampler.uniform_at = lambda *key: (uniform_at(*key) + 0.5) % 1
"""
NO_MEMORY = """
import sys

if "kvrelay.worker.ranks" in sys.orig_argv:
    import torch
    from kvrelay.runner.runner import Runner

    def launch(self, batch, cache, launch=Runner._launch):
        if batch.chunks[0].start > 50:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return launch(self, batch, cache)

    Runner._launch = launch
"""


@pytest.mark.parametrize(
    ("sabotage", "cause"),
    [
        exhaustive(OTHER_LUCK, "rank 1 drew other tokens than rank 0"),
        exhaustive(NO_MEMORY, "rank 1: the device failed: CUDA out of memory"),
    ],
    ids=["other tokens", "no memory"],
)
def test_a_rank_that_cannot_keep_in_step_ends_its_worker_and_requests_fail_over(
    workers, tmp_path, sabotage, cause
):
    (tmp_path / "sitecustomize.py").write_text(sabotage)
    victim = workers.start("decode", 2, env={"PYTHONPATH": str(tmp_path)})
    front = workers.frontend(workers.shared("prefill", 2), workers.shared("decode", 2), victim)
    request = SAMPLED | {"prompt": [prompt(100), prompt(100)], "max_tokens": 20}
    ranks = ranks_of(victim)

    answer = uncached(front, request)

    assert victim.process.wait(60) == 1
    assert f"exiting to be restarted: {cause}" in victim.log
    assert all(map(has_ended, ranks))
    assert answer == uncached(workers.pair(2, 2), request)
    front.wait_for_pools(prefill=1, decode=1)
    front.wait_until_idle()


@pytest.mark.exhaustive
def test_rank_0_leaves_no_orphan_and_the_blocks_granted_to_it_come_back(workers):
    victim, decode = workers.start("prefill", 2), workers.shared("decode", 2)
    front = workers.frontend(victim, decode)
    uncached(front, GREEDY)
    front.wait_until_idle()
    ranks = ranks_of(victim)

    # Stopped, it holds up the prompt, and cannot end by noticing anything.
    ranks[1].suspend()
    with Stream(front, **GREEDY | {"prompt": prompt(600)}):
        wait_until(lambda: front.workers("decode")[0]["blocks"]["held"], "a grant")
        victim.kill()
        wait_until(lambda: has_ended(ranks[1]), "rank 1 to end")
    front.wait_for_pools(prefill=0, decode=1)
    front.wait_until_idle()


def cut_connections(process, other):
    """Shut down, from outside, the sockets that join two of our processes."""
    theirs = {(c.laddr, c.raddr) for c in other.net_connections()}
    descriptors = [c.fd for c in process.net_connections() if (c.raddr, c.laddr) in theirs]
    assert descriptors
    with open(os.pidfd_open(process.pid)) as handle:
        for descriptor in descriptors:
            copy = ctypes.CDLL(None).syscall(PIDFD_GETFD, handle.fileno(), descriptor, 0)
            if copy < 0:
                pytest.skip("this host does not let a process reach its child's sockets")
            with socket.socket(fileno=copy) as connection:
                connection.shutdown(socket.SHUT_RDWR)


def test_one_broken_pair_of_ranks_restarts_prefill_and_spares_decode(workers):
    prefill, decode = workers.start("prefill", 1), workers.shared("decode", 2)
    front = workers.frontend(prefill, decode)
    uncached(front, GREEDY)

    cut_connections(ranks_of(decode)[1], psutil.Process(prefill.pid))

    assert prefill.process.wait(60) == EXIT_FOR_RESTART
    assert uncached(workers.pair(1, 2), GREEDY)["usage"] == (670, 24)


def test_a_signal_to_every_rank_drains_the_worker(workers):
    worker = workers.start("decode", 2)
    ranks = ranks_of(worker)
    for process in reversed(ranks):
        process.terminate()

    assert worker.process.wait(60) == 0
    assert all(map(has_ended, ranks))


def test_a_rank_that_cannot_load_ends_the_start_with_its_cause(workers, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    tensors, name = load_file(folder / "model.safetensors"), "model.layers.1.mlp.up_proj.weight"
    tensors[name][-1] = 1e6  # In rank 1's half.
    save_file(tensors, folder / "model.safetensors")

    worker = workers.start("decode", 2, model=folder, dtype="float16")

    assert worker.process.wait(90) == 1
    assert worker.log.splitlines()[-1].startswith(f"kvrelay: rank 1: tensor {name} overflows")


@pytest.mark.exhaustive
def test_two_ranks_give_the_same_bits_with_drafts_as_without(workers):
    drafting = workers.shared("decode", 2)
    plain = workers.start("decode", 2, speculation="off")
    request = SAMPLED | {"prompt": prompt(40), "max_tokens": 200, "ignore_eos": False}
    request["guided_regex"] = "([a-c]: the user asks a question, ){40}"
    expected = uncached(workers.frontend(workers.shared("prefill", 1), plain), request)
    before = drafting.metric('kvrelay_draft_tokens_total{outcome="accepted"')

    assert uncached(workers.pair(1, 2), request) == expected
    assert drafting.metric('kvrelay_draft_tokens_total{outcome="accepted"') > before
    assert plain.metric("kvrelay_draft_tokens_total") == 0
