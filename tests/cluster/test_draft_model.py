"""A decode worker with a draft model pairs with those that have none, and gives their answers."""

import pytest

from harness.checkpoints import write_tiny_checkpoint
from harness.cluster import Cluster
from harness.requests import SAMPLED, prompt
from harness.streams import Stream, answer_of


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_a_draft_model_follows_a_handoff_and_its_stream_resumes_without_it(
    tmp_path, empty_database, ranks
):
    # It drafts for itself, and its logits are so far apart that it is sure of its tokens.
    model = write_tiny_checkpoint(tmp_path / "model", "granite", logits_scaling=0.05)
    short = SAMPLED | {"prompt": prompt(9, seed=1), "temperature": 0, "max_tokens": 5}
    short |= {"repetition_penalty": 100}
    long = SAMPLED | {"prompt": prompt(100), "temperature": 2, "max_tokens": 1500}
    with Cluster(tmp_path, model=model, redis_url=empty_database()) as cluster:
        cluster.start("prefill", tensor_parallel_size=ranks)
        drafting = cluster.start("decode", draft_model=model, tensor_parallel_size=ranks)
        frontend = cluster.frontend(disaggregate="always")
        frontend.wait_for_pools(prefill=1, decode=1)

        # A worker's first drafts depend on no measurement. Later it learns that these do not pay.
        first = frontend.complete(**short, return_token_ids=True)
        tokens = first["choices"][0]["token_ids"]
        assert len({*tokens, *short["prompt"]}) == 5 + 9, "the lookup must have nothing to find"
        assert first["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] > 0

        with Stream(frontend, **long) as stream:
            stream.read(20)
            drafting.kill()
            cluster.start("decode", speculation="off", tensor_parallel_size=ranks)
            resumed = stream.answer()
        assert frontend.record(stream.id)["subrequests"][0]["attempt"] > 1
        assert resumed == answer_of(frontend.complete(**long))
        assert answer_of(first) == answer_of(frontend.complete(**short))
