"""Each family through the split cluster, against transformers in fp32."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from harness.checkpoints import VOCAB_SIZE, write_tiny_checkpoint
from harness.cluster import Cluster
from harness.requests import prompt
from tests.support.families import VARIANTS


def check_greedy(model, tokens, answer, logprobs):
    """Each token anew, as LongRoPE needs once the text outgrows the original context."""
    for position, (token, logprob) in enumerate(zip(answer, logprobs, strict=True)):
        with torch.no_grad():
            logits = model(torch.tensor([tokens + answer[:position]]), use_cache=False).logits
        expected = logits[0, -1].log_softmax(-1)
        assert abs(logprob - expected[token]) < 0.05, (len(tokens), position)
        assert expected.max() - expected[token] < 0.05, "greedy text may differ only at a near tie"


@pytest.mark.parametrize("variant", ["granite", "smollm3 window", "phi3 longrope", "qwen3 yarn"])
def test_logprobs_after_a_handoff_are_those_of_transformers(tmp_path, empty_database, variant):
    family, config = VARIANTS[variant]
    folder = write_tiny_checkpoint(tmp_path / "model", family, **config)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with Cluster(tmp_path, model=folder, redis_url=empty_database()) as cluster:
        for role in ("prefill", "decode"):
            cluster.start(role)
        frontend = cluster.frontend(disaggregate="always")
        frontend.wait_for_pools(prefill=1, decode=1)

        every = frontend.complete(prompt=[*range(VOCAB_SIZE)], max_tokens=0, echo=True, logprobs=0)
        labels = every["choices"][0]["logprobs"]["tokens"]

        # LongRoPE changes after 64 tokens. These prompts share blocks across that line.
        text = prompt(100, seed=1)
        options = {"max_tokens": 16, "temperature": 0, "logprobs": 0, "ignore_eos": True, "n": 2}
        for length in (1, 55, 64, 65, 100, 33):
            choices = frontend.complete(prompt=text[:length], **options)["choices"]
            first, second = (choice["logprobs"] for choice in choices)
            assert first == second
            answer = [labels.index(label) for label in first["tokens"]]
            check_greedy(model, text[:length], answer, first["token_logprobs"])
        frontend.wait_until_idle()
        assert frontend.workers("decode")[0]["kv_bytes_received"] > 0
