"""What every deployed cluster must do."""

import random

from tests.support.waiting import wait_until


def check_cluster(endpoint, prefill, decode):
    """Every worker takes part in a handoff, and all of them give one answer."""
    roles = ["decode"] * decode + ["prefill"] * prefill
    wait_until(
        lambda: sorted(w["role"] for w in endpoint.workers() if w["state"] == "ready") == roles,
        f"{prefill} prefill and {decode} decode workers",
    )
    model = endpoint.http.get("/v1/models").raise_for_status().json()["data"][0]["id"]
    generator = random.Random(0)

    def all_have_moved_blocks():
        # New prompts each time, since a cached one moves nothing and draws work to its worker.
        prompts = [[generator.randrange(3, 300) for _ in range(40)] for _ in range(6)]
        answer = endpoint.complete(
            model=model, prompt=prompts * 2, max_tokens=8, temperature=0, ignore_eos=True
        )
        texts = [choice["text"] for choice in answer["choices"]]
        assert answer["usage"]["completion_tokens"] == 12 * 8
        assert texts[:6] == texts[6:]
        return all(w["kv_bytes_sent"] + w["kv_bytes_received"] for w in endpoint.workers())

    wait_until(all_have_moved_blocks, "every worker to move KV blocks")
