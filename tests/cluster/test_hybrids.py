"""Windows and recurrent states between real workers: what is sent, reused and resumed."""

import os
import signal

import pytest

from harness.checkpoints import write_tiny_checkpoint
from harness.cluster import Cluster
from harness.requests import SAMPLED, prompt
from harness.streams import Stream, answer_of
from tests.support.families import VARIANTS

ROWS = 20
BLOCK_BYTES = 2 * 2 * 16 * 32 * 2
"""Here a group is one layer: 2 heads of keys and values, for 16 tokens of 32 fp16 numbers."""
STATE_BYTES = 3 * 4 * (2 * 12 * 8 + 3 * (12 + 12 + 2 * 8)) * 4
"""Three layers of four key heads, each with two matrices and three inputs to convolve."""
COPIES = 'kvrelay_host_cache_copies_total{way="%s"}'
BLOCKS_SENT = {
    "gemma3": ROWS + 3,  # The last row, and two for a window of 21 that ends before it.
    "qwen3.5": ROWS + -(-STATE_BYTES // BLOCK_BYTES),
}


@pytest.mark.parametrize("variant", BLOCKS_SENT)
def test_a_conversation_across_a_handoff_and_a_killed_worker(tmp_path, empty_database, variant):
    family, config = VARIANTS[variant]
    folder = write_tiny_checkpoint(tmp_path / "model", family, **config)
    with Cluster(tmp_path, model=folder, redis_url=empty_database()) as cluster:
        for role in ("prefill", "decode", "decode"):
            cluster.start(role, return_kv="always")
        front = cluster.frontend(disaggregate="always")
        front.wait_for_pools(prefill=1, decode=2)

        first = prompt(16 * ROWS - 5, seed=1)
        front.complete(**SAMPLED, prompt=first, max_tokens=2)
        front.wait_until_idle()
        received = sum(worker["kv_bytes_received"] for worker in front.workers("decode"))
        assert received == BLOCKS_SENT[variant] * BLOCK_BYTES

        request = SAMPLED | {"prompt": first + prompt(30, seed=2), "n": 2, "max_tokens": 250}
        with Stream(front, **request) as stream:
            stream.read(10)
            victim = front.record(stream.id)["subrequests"][0]["decode"]
            os.kill(next(w["pid"] for w in front.workers() if w["id"] == victim), signal.SIGKILL)
            answer = stream.answer()
        assert front.record(stream.id)["subrequests"][0]["attempt"] > 1
        assert stream.events[-2]["usage"]["prompt_tokens_details"]["cached_tokens"] == 304
        assert answer == answer_of(front.complete(**request, cache_salt="nothing is cached"))

        turn = SAMPLED | {"prompt": prompt(50), "max_tokens": 47, "return_token_ids": True}
        history = turn["prompt"] + front.complete(**turn)["choices"][0]["token_ids"]
        turn |= {"prompt": history + prompt(40), "max_tokens": 4}
        returned = front.complete(**turn)
        assert returned["usage"]["prompt_tokens_details"]["cached_tokens"] == 96
        assert answer_of(returned) == answer_of(front.complete(**turn, cache_salt="nor here"))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("variant", "formats"),
    [("qwen3.5", {}), ("gemma3", {"backend": "torch", "kv_cache_dtype": "fp8"})],
)
def test_an_answer_returns_from_decodes_host_tier(tmp_path, empty_database, variant, formats):
    family, config = VARIANTS[variant]
    folder = write_tiny_checkpoint(tmp_path / "model", family, **config)
    with Cluster(tmp_path, model=folder, redis_url=empty_database()) as cluster:
        cluster.start("prefill", return_kv="always", **formats)
        decode = cluster.start("decode", kv_blocks=40, host_cache_gb=0.01, **formats)
        front = cluster.frontend(disaggregate="always")
        front.wait_for_pools(prefill=1, decode=1)
        turn = SAMPLED | {"prompt": prompt(50), "max_tokens": 47, "return_token_ids": True}
        history = turn["prompt"] + front.complete(**turn)["choices"][0]["token_ids"]
        (listed,) = front.workers("decode")
        while decode.metric(COPIES % "stored") < listed["blocks"]["total"]:
            front.complete(**turn | {"prompt": prompt(400), "max_tokens": 2})
        turn |= {"prompt": history + prompt(40), "max_tokens": 1}

        returned = front.complete(**turn)

        assert returned["usage"]["prompt_tokens_details"]["cached_tokens"] == 96
        assert decode.metric(COPIES % "loaded") > 0
        assert answer_of(returned) == answer_of(front.complete(**turn, cache_salt="not cached"))
        front.wait_until_idle()
