"""A real model through the whole cluster, with the official client."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import transformers

from harness.requests import prompt
from harness.streams import answer_of
from harness.waiting import wait_until
from kvrelay.runtime.settings import DEFAULT_MODEL

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "Photosynthesis turns light into chemical energy. " * 40 + "In short,",
]


@pytest.fixture(scope="module")
def reference():
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    return tokenizer, model


@pytest.mark.parametrize("text", PROMPTS, ids=range(len(PROMPTS)))
def test_greedy_text_and_logprobs_are_those_of_transformers(smol, reference, text):
    tokenizer, model = reference
    ids = tokenizer(text, return_tensors="pt").input_ids
    expected = model.generate(
        ids, max_new_tokens=24, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    drawn = expected.sequences[0, ids.shape[1] :]

    answer = smol.openai.completions.create(
        model=smol.model, prompt=text, max_tokens=24, temperature=0, logprobs=0
    )

    choice = answer.choices[0]
    assert choice.text == tokenizer.decode(drawn, skip_special_tokens=True)
    logprobs = torch.cat(expected.logits).log_softmax(-1).gather(1, drawn[:, None]).flatten()
    assert choice.logprobs.token_logprobs == pytest.approx(logprobs.tolist(), abs=0.05)
    assert answer.usage.prompt_tokens == ids.shape[1]


def test_chat_uses_the_template_and_streams_the_same_text(smol, reference):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    request = {"model": smol.model, "messages": messages, "temperature": 0, "max_tokens": 12}

    answer = smol.openai.chat.completions.create(**request)
    chunks = smol.openai.chat.completions.create(**request, stream=True)

    text = answer.choices[0].message.content
    assert "Paris" in text
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    templated = reference[0].apply_chat_template(messages, add_generation_prompt=True)
    assert answer.usage.prompt_tokens == len(templated["input_ids"])


def test_logprobs_are_the_same_bits_cold_cached_and_in_a_crowd(smol):
    request = {"prompt": prompt(70), "max_tokens": 12, "logprobs": 2, "seed": 1, "ignore_eos": True}

    cold = smol.complete(**request)
    cached = smol.complete(**request)
    with ThreadPoolExecutor(6) as threads:
        for length in (5, 17, 33, 40, 90):
            threads.submit(smol.complete, prompt=prompt(length), max_tokens=30, ignore_eos=True)
        crowded = threads.submit(smol.complete, **request, cache_salt="another").result()

    cached_tokens = [a["usage"]["prompt_tokens_details"]["cached_tokens"] for a in (cold, cached)]
    assert cached_tokens == [0, 64]
    assert crowded["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert cold["choices"] == cached["choices"] == crowded["choices"]


def test_a_stop_string_ends_the_answer_before_it(smol):
    request = {"prompt": "1, 2, 3, 4,", "temperature": 0, "max_tokens": 500}

    answer = answer_of(smol.complete(**request, stop=[", 8"]))

    assert answer["choices"][0]["text"] == " 5, 6, 7"
    assert answer["choices"][0]["finishes"] == ["stop"]


def test_only_blocks_that_decode_lacks_are_moved(smol):
    def moved():
        workers = smol.workers()
        return [sum(w[field] for w in workers) for field in ("kv_bytes_sent", "kv_bytes_received")]

    block_bytes = 30 * 2 * 3 * 64 * 16 * 2  # Layers, K and V, heads, head size, tokens, fp16.
    request, stem = {"max_tokens": 30, "n": 3, "ignore_eos": True}, prompt(70)
    start, _ = moved()

    for tokens, blocks in [(stem, 5), (stem + prompt(42), 5 + 3)]:
        smol.complete(**request, prompt=tokens)
        expected = [start + blocks * block_bytes] * 2
        wait_until(lambda: moved() == expected, f"{blocks} blocks to be reported")  # noqa: B023


def test_workers_list_their_capabilities(smol):
    listed = {worker["role"]: worker["capabilities"] for worker in smol.workers()}
    sampling = ["allowed_token_ids", "bad_words", "drain", "grammar", "rank_prompt", "returns"]
    assert listed == {"prefill": sampling, "decode": sorted([*sampling, "local_prefill"])}


def test_each_service_is_a_process_and_the_frontend_has_no_torch(smol):
    children = psutil.Process(smol.service.pid).children()
    by_command = {child.cmdline()[-1]: child for child in children if "python" in child.name()}

    def has_torch(command):
        return any("libtorch" in region.path for region in by_command[command].memory_maps())

    assert {w["role"]: w["pid"] for w in smol.workers()} == {
        role: by_command[role].pid for role in ("prefill", "decode")
    }
    assert any("redis" in child.name() or "valkey" in child.name() for child in children)
    assert has_torch("decode") and not has_torch("frontend")
