"""Each family through the split cluster, against transformers in fp32."""

import pytest

from harness.checkpoints import VOCAB_SIZE, write_tiny_checkpoint
from harness.cluster import Cluster
from harness.reference import Reference
from harness.requests import prompt
from tests.support.families import VARIANTS
from tests.support.formats import write_format
from tests.support.tiers import exhaustive


def check_greedy(reference, tokens, answer, logprobs):
    """Each token anew, as LongRoPE needs once the text outgrows the original context."""
    for position, (token, logprob) in enumerate(zip(answer, logprobs, strict=True)):

        def errors_of(expected, token=token, logprob=logprob):
            """Greedy text may differ only at a near tie."""
            return abs(logprob - expected[-1, token]), expected[-1].max() - expected[-1, token]

        comparison = reference.compare(tokens + answer[:position], errors_of, 0.05)
        assert comparison.worst_error < 0.05, (len(tokens), position)
        assert comparison.other_experts <= 2


@pytest.mark.parametrize(
    ("variant", "ranks"),
    [
        ("phi3 longrope", (1, 1)),
        ("gpt_oss", (2, 1)),
        ("qwen3.5 experts", (1, 2)),
        exhaustive("granite", (1, 1)),
        exhaustive("smollm3 window", (1, 1)),
        exhaustive("qwen3 yarn", (1, 1)),
        exhaustive("granitemoe", (1, 1)),
        exhaustive("qwen3_moe", (2, 1)),
        exhaustive("mixtral", (1, 2)),
        exhaustive("gemma3", (1, 2)),
        exhaustive("qwen3.5", (2, 1)),
    ],
    ids=str,
)
def test_logprobs_after_a_handoff_are_those_of_transformers(
    tmp_path, empty_database, variant, ranks
):
    family, config = VARIANTS[variant]
    folder = write_tiny_checkpoint(tmp_path / "model", family, **config)
    check_handoff(tmp_path, empty_database(), folder, Reference(folder), ranks)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [("mxfp4", (1, 1)), exhaustive("fp8 blocks", (2, 1)), exhaustive("gptq desc_act", (1, 1))],
    ids=str,
)
def test_a_quantized_checkpoint_has_the_logprobs_of_its_weights(
    tmp_path, empty_database, name, ranks
):
    folder, plain = write_format(tmp_path, name)
    check_handoff(tmp_path, empty_database(), folder, Reference(plain), ranks, lengths=(55,))


@pytest.mark.exhaustive
def test_an_fp8_cache_is_handed_over_as_it_is_in_half_the_bytes(tmp_path, empty_database):
    folder = write_tiny_checkpoint(tmp_path / "model")
    request = {"prompt": prompt(48, seed=1), "max_tokens": 4, "temperature": 0, "logprobs": 0}

    def serve(disaggregate, **formats):
        logs = tmp_path / f"{disaggregate}{len(formats)}"
        logs.mkdir()
        with Cluster(logs, model=folder, redis_url=empty_database()) as cluster:
            roles = {"prefill": int(disaggregate == "always"), "decode": 1}
            for role in filter(roles.get, roles):
                cluster.start(role, backend="torch", quantization="fp8", **formats)
            frontend = cluster.frontend(disaggregate=disaggregate)
            frontend.wait_for_pools(**roles)
            answer = frontend.complete(**request, ignore_eos=True)["choices"][0]["logprobs"]
            frontend.wait_until_idle()
            return answer["token_logprobs"], frontend.workers("decode")[0]["kv_bytes_received"]

    handed, fp8_bytes = serve("always", kv_cache_dtype="fp8")
    assert handed == pytest.approx(serve("auto", kv_cache_dtype="fp8")[0], abs=1e-3)
    assert 0 < 2 * fp8_bytes == serve("always")[1]


def check_handoff(tmp_path, redis_url, folder, reference, sizes, lengths=(1, 55, 64, 65, 100, 33)):
    with Cluster(tmp_path, model=folder, redis_url=redis_url) as cluster:
        for role, ranks in zip(("prefill", "decode"), sizes, strict=True):
            cluster.start(role, tensor_parallel_size=ranks)
        frontend = cluster.frontend(disaggregate="always")
        frontend.wait_for_pools(prefill=1, decode=1)

        every = frontend.complete(prompt=[*range(VOCAB_SIZE)], max_tokens=0, echo=True, logprobs=0)
        labels = every["choices"][0]["logprobs"]["tokens"]

        # LongRoPE changes after 64 tokens. These prompts share blocks across that line.
        text = prompt(100, seed=1)
        options = {"max_tokens": 16, "temperature": 0, "logprobs": 0, "ignore_eos": True, "n": 2}
        for length in lengths:
            choices = frontend.complete(prompt=text[:length], **options)["choices"]
            first, second = (choice["logprobs"] for choice in choices)
            assert first == second
            answer = [labels.index(label) for label in first["tokens"]]
            check_greedy(reference, text[:length], answer, first["token_logprobs"])
        frontend.wait_until_idle()
        assert frontend.workers("decode")[0]["kv_bytes_received"] > 0
