"""Prompts go where they are cached, and past the prefill pool when that is quicker or empty."""

import pytest

from harness.cluster import Cluster, frozen
from harness.requests import ANY, SAMPLED, prompt
from harness.streams import answer_of
from harness.waiting import wait_until


def served(front, **request):
    """The workers that a request got, and its cached tokens."""
    answer = front.complete(**ANY | {"max_tokens": 4} | request)
    (subrequest,) = front.record(answer["id"])["subrequests"]
    cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
    return subrequest["prefill"], subrequest["decode"], cached


def test_prompts_follow_their_prefix_and_a_short_remainder_skips_prefill(pools):
    stem = prompt(320)
    prefill, decode, _ = served(pools, prompt=stem)

    for _ in range(2):
        assert served(pools, prompt=stem + prompt(100)) == (prefill, decode, 320)
    assert served(pools, prompt=stem + prompt(20)) == (None, decode, 320)
    salted_on, _, cached = served(pools, prompt=stem, cache_salt="tenant")
    assert salted_on not in (None, prefill) and cached == 0


def test_a_next_turn_finds_the_last_answer_cached_and_is_answered_as_without_it(smol):
    request = {"seed": 3, "ignore_eos": True, "logprobs": 1, "return_token_ids": True}
    first = prompt(50)
    answer = smol.complete(**request, prompt=first, max_tokens=47)["choices"][0]["token_ids"]
    request |= {"prompt": first + answer + prompt(40), "max_tokens": 4}

    warm, cold = smol.complete(**request), smol.complete(**request, cache_salt="stranger")

    assert smol.record(warm["id"])["subrequests"][0]["prefill"]
    cached = [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in (warm, cold)]
    assert cached == [96, 0]
    assert answer_of(warm) == answer_of(cold)


def test_the_shortcut_gives_the_bits_of_a_handoff(pools):
    request = SAMPLED | {"prompt": prompt(20), "n": 3, "max_tokens": 40, "echo": True}

    short = pools.complete(**request)
    batch = pools.complete(**request | {"prompt": [request["prompt"], [5]]})

    prefills = [pools.record(each["id"])["subrequests"][0]["prefill"] for each in (short, batch)]
    assert prefills[0] is None and prefills[1]
    assert answer_of(short)["choices"] == answer_of(batch)["choices"][:3]


def test_decode_carries_on_while_the_prefill_pool_is_lost(pools):
    request = SAMPLED | {"prompt": prompt(600), "n": 2, "max_tokens": 20}

    with frozen([worker["pid"] for worker in pools.workers("prefill")]):
        alone = pools.complete(**request)
        assert pools.record(alone["id"])["subrequests"][0]["prefill"] is None
        ready = pools.http.get("/ready")
        assert ready.status_code == 503 and "decode workers compute the prompts" in ready.text

    pools.wait_for_pools(prefill=2, decode=2)
    assert answer_of(alone) == answer_of(pools.complete(**request, cache_salt="split"))


@pytest.mark.exhaustive
def test_a_cluster_with_no_prefill_pool_serves_every_kind_of_request(pools, tmp_path, tiny_model):
    kinds = [{"n": 3}, {"max_tokens": 1, "n": 2}, {"max_tokens": 0, "echo": True}, {"echo": True}]
    with Cluster(tmp_path, model=tiny_model) as cluster:
        up = cluster.up(prefill=0)
        wait_until(lambda: up.http.get("/ready").status_code == 200, "the cluster to be ready")

        for kind in kinds:
            request = SAMPLED | {"prompt": [prompt(300), prompt(5)], "max_tokens": 20} | kind
            assert answer_of(up.complete(**request)) == answer_of(pools.complete(**request))
        session = up.http.post("/v1/sessions", json={}).json()["id"]
        pieces = [prompt(100), prompt(700)]
        for piece, max_tokens in zip(pieces, (0, 20), strict=True):
            request = SAMPLED | {"prompt": piece, "max_tokens": max_tokens}
            answer = up.http.post(f"/v1/sessions/{session}/input", json=request).json()
        whole = pools.complete(**request | {"prompt": pieces[0] + pieces[1]})
        assert answer_of(answer) == answer_of(whole)
        assert [worker["role"] for worker in up.workers()] == ["decode"]
        up.wait_until_idle()
