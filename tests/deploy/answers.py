"""What every deployed cluster must do."""

import secrets

from harness.streams import answer_of
from harness.waiting import wait_until


def check_cluster(endpoint, prefill, decode):
    """Every worker takes part in a handoff, and all of them give one answer."""
    roles = ["decode"] * decode + ["prefill"] * prefill
    wait_until(
        lambda: sorted(w["role"] for w in endpoint.workers() if w["state"] == "ready") == roles,
        f"{prefill} prefill and {decode} decode workers",
    )
    model = endpoint.http.get("/v1/models").raise_for_status().json()["data"][0]["id"]
    request = {"prompt": list(range(3, 43)), "max_tokens": 8, "temperature": 0, "logprobs": 1}
    answers, served = [], set()

    def all_have_answered():
        # With a new salt no cache has the prompt, so it is handed over, and workers take turns.
        answer = endpoint.complete(
            model=model, ignore_eos=True, cache_salt=secrets.token_hex(), **request
        )
        (subrequest,) = endpoint.record(answer["id"])["subrequests"]
        assert subrequest["prefill"], "the prompt was not handed over"
        answers.append(answer_of(answer))
        served.update((subrequest["prefill"], subrequest["decode"]))
        return len(served) == prefill + decode and len(answers) > 1

    def all_have_moved_blocks():
        return all(w["kv_bytes_sent"] + w["kv_bytes_received"] for w in endpoint.workers())

    wait_until(all_have_answered, "every worker to take part in an answer")
    assert answers[0]["usage"] == (40, 8)
    assert answers == [answers[0]] * len(answers)
    wait_until(all_have_moved_blocks, "every worker to move KV blocks")
