"""The host tier between real workers, from the request to the metrics."""

import pytest

from harness.requests import SAMPLED, prompt
from harness.streams import answer_of
from tests.support.tiers import exhaustive

ROWS = 20


@pytest.mark.parametrize(
    ("prefill_size", "decode_size"), [(1, 1), exhaustive(2, 1), exhaustive(1, 2)]
)
def test_evicted_prompts_give_the_same_answer_and_move_no_kv(workers, prefill_size, decode_size):
    sizes = {"kv_blocks": ROWS + 6, "host_cache_gb": 0.001}
    prefill = workers.start("prefill", prefill_size, **sizes)
    decode = workers.start("decode", decode_size, **sizes)
    front = workers.frontend(prefill, decode)
    requests = [SAMPLED | {"prompt": prompt(16 * ROWS + 5), "max_tokens": 8, "n": 2} for _ in "abc"]
    computed = [front.complete(**request) for request in requests]
    moved = decode.metric("kvrelay_kv_transfer_bytes_total")

    loaded = [front.complete(**request) for request in requests]

    assert list(map(answer_of, loaded)) == list(map(answer_of, computed))
    assert {each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in loaded} == {320}
    # Decode has the prompts in a tier of its own, and is sent only their last blocks.
    assert decode.metric("kvrelay_kv_transfer_bytes_total") - moved == moved / (ROWS + 1)
    front.wait_until_idle()
    for worker in prefill, decode:
        (listed,) = front.workers(worker.command)
        count = worker.metric('kvrelay_host_cache_copies_total{way="loaded"}')
        assert count == listed["host_cache"]["loaded"] >= 2 * ROWS
        worker.kill()
