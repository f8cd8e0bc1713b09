"""Reads a command line as vLLM would: the model first, its spellings, and its flags.

A flag of vLLM's that cannot change an answer is accepted and logged. Any other is refused by name.
An option that kvrelay has itself is never looked up here, except to read its values.
"""

import json
import os
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from kvrelay.runtime.errors import StartupError

_SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-asc": "--api-server-count",
    "-q": "--quantization",
    "-cc": "--compilation-config",
    "-O": "--compilation-config",
    "-sc": "--speculative-config",
}
_RENAMED = {"--kv-offloading-size": "--host-cache-gb"}
_LISTS = frozenset({"--served-model-name", "--api-key", "--allowed-origins"})
"""Each takes every word up to the next flag, or a JSON array."""
_MEANS_DEFAULT = {"--load-format": "auto", "--device": "auto"}

_IDLE_SWITCHES = frozenset(
    {
        # Always on, or found from the checkpoint.
        "--async-scheduling",
        "--enable-auto-tool-choice",
        "--enable-chunked-prefill",
        "--enable-prefix-caching",
        "--enable-prompt-tokens-details",
        "--enable-reasoning",
        "--enable-request-id-headers",
        "--language-model-only",
        "--trust-remote-code",
        # They tune parts of vLLM that kvrelay does not have.
        "--disable-cascade-attn",
        "--disable-custom-all-reduce",
        "--disable-fastapi-docs",
        "--disable-frontend-multiprocessing",
        "--disable-log-requests",
        "--disable-log-stats",
        "--disable-uvicorn-access-log",
        "--enable-expert-parallel",
        "--enable-log-requests",
        "--enable-server-load-tracking",
        "--use-tqdm-on-load",
        "--use-v2-block-manager",
    }
)
"""Each also has a form with --no-."""
_IDLE_OPTIONS = frozenset(
    {
        "--attention-backend",
        "--compilation-config",
        "--cuda-graph-sizes",
        "--cudagraph-capture-sizes",
        "--distributed-executor-backend",
        "--guided-decoding-backend",
        "--kv-transfer-config",
        "--limit-mm-per-prompt",
        "--long-prefill-token-threshold",
        "--max-log-len",
        "--max-logprobs",
        "--max-seq-len-to-capture",
        "--num-scheduler-steps",
        "--prefix-caching-hash-algo",
        "--reasoning-parser",
        "--speculative-config",
        "--swap-space",
        "--tool-call-parser",
        "--uvicorn-log-level",
    }
)


@dataclass(frozen=True, slots=True)
class _Refusal:
    advice: str
    harmless: tuple[str, ...] = ()
    """The values that ask for what kvrelay does anyway."""


_EDIT_CONFIG = _Refusal("edit config.json in a copy of the model's folder")
_NO_LORA = _Refusal("merge the adapter into the checkpoint")
_NO_TLS = _Refusal("put a proxy in front for TLS")
_GENERATES = _Refusal("kvrelay only generates", ("auto", "generate"))
_REFUSALS = {
    "--api-server-count": _Refusal("use --frontends", ("1",)),
    "--chat-template-content-format": _Refusal("content is a string", ("auto", "string")),
    "--config": _Refusal("give its options as flags, or as KVRELAY_* variables"),
    "--cpu-offload-gb": _Refusal("the weights must fit on the device", ("0",)),
    "--data-parallel-size": _Refusal("use --prefill and --decode", ("1",)),
    "--default-chat-template-kwargs": _Refusal("send chat_template_kwargs in each request"),
    "--download-dir": _Refusal("set HF_HUB_CACHE"),
    "--enable-lora": _NO_LORA,
    "--hf-overrides": _EDIT_CONFIG,
    "--hf-token": _Refusal("set HF_TOKEN"),
    "--kv-offloading-backend": _Refusal("--host-cache-gb needs none", ("native",)),
    "--logprobs-mode": _Refusal("logprobs are the model's own", ("raw_logprobs",)),
    "--lora-modules": _NO_LORA,
    "--override-generation-config": _Refusal("send those fields in each request"),
    "--pipeline-parallel-size": _Refusal("use --tensor-parallel-size", ("1",)),
    "--rope-scaling": _EDIT_CONFIG,
    "--rope-theta": _EDIT_CONFIG,
    "--runner": _GENERATES,
    "--scheduling-policy": _Refusal("it cannot be chosen", ("fcfs",)),
    "--seed": _Refusal("send a seed in each request", ("0",)),
    "--ssl-certfile": _NO_TLS,
    "--ssl-keyfile": _NO_TLS,
    "--task": _GENERATES,
    "--tokenizer": _Refusal("put tokenizer.json in the model's folder"),
    "--tokenizer-mode": _Refusal("kvrelay reads tokenizer.json", ("auto", "hf")),
}


@dataclass(slots=True)
class Translated:
    words: list[str] = field(default_factory=list)
    """The same command line in kvrelay's own options."""
    idle: list[str] = field(default_factory=list)
    """The flags that were left out because they change nothing here."""


def translate(given: Sequence[str], own: Mapping[str, bool]) -> Translated:
    """`own` has each of the command's flags, and whether it takes a value."""
    result, rest = Translated(), deque(given)
    models: list[str] = []
    flagged: list[str] = []  # The last --model, which overrides earlier ones as any flag does.
    greedy = None  # A flag that took several words, of which the last might be meant as the model.
    while rest:
        word = rest.popleft()
        if not word.startswith("-"):
            models.append(word)
            continue
        flag, values = _split(word)
        if flag == "--generation-config":
            result.words += _generation_config(values, rest)
        elif flag == "--speculative-config" and (model := _draft_model(values, rest)):
            result.words.append(f"--draft-model={model}")
        elif flag in _LISTS:
            values = values or _take_values(rest)
            greedy = flag if len(values) > 1 else greedy
            result.words += [f"{flag}={item}" for item in _items(flag, values)]
        elif own.get(flag) and (values or rest):
            value = values[0] if values else rest.popleft()
            if flag == "--model":
                flagged = [value]
            elif value != _MEANS_DEFAULT.get(flag):
                result.words.append(f"{flag}={value}")
        elif flag in own:
            result.words.append("=".join([flag, *values]))
        elif _is_idle(flag, values, rest):
            result.idle.append(flag)
        else:
            return Translated([word])  # The parser refuses it, and suggests a similar option.
    models += flagged
    if len(set(models)) > 1:
        raise StartupError(f"give one model, not both {models[0]} and {models[-1]}")
    if greedy and not models and not os.environ.get("KVRELAY_MODEL"):
        raise StartupError(f"{greedy} takes every word after it, so name the model before it")
    result.words += [f"--model={model}" for model in models[:1]]
    return result


def _split(word: str) -> tuple[str, list[str]]:
    """A flag's usual name, and the value that is attached to it."""
    name, equals, value = word.partition("=")
    if name[:2] == "-O" and name[2:].isdigit():
        return _SHORT["-O"], [name[2:]]
    # vLLM sets one key of a JSON option as --option.key.
    name = name.partition(".")[0].replace("_", "-")
    return (_SHORT | _RENAMED).get(name, name), [value] if equals else []


def _take_values(rest: deque[str]) -> list[str]:
    """At least one word if there is any, since a key may start with a dash."""
    values = [rest.popleft()] if rest else []
    while rest and not rest[0].startswith("-"):
        values.append(rest.popleft())
    return values


def _items(flag: str, values: list[str]) -> list[str]:
    if not values:
        raise StartupError(f"{flag} needs a value")
    if flag != "--allowed-origins" or not values[0].startswith("["):
        return values
    try:
        return [*map(str, json.loads(values[0])), *values[1:]]
    except ValueError as error:
        raise StartupError(f"{flag} is not a valid JSON array: {error}") from None


def _generation_config(values: list[str], rest: deque[str]) -> list[str]:
    """Here it is a switch. vLLM's takes `auto` for on, `vllm` for off, or a folder."""
    if not values and rest and rest[0] in ("auto", "vllm"):
        values = [rest.popleft()]
    if values not in ([], ["auto"], ["vllm"]):
        raise StartupError("--generation-config reads only the model's own file")
    return [] if values == ["vllm"] else ["--generation-config"]


def _draft_model(values: list[str], rest: deque[str]) -> str | None:
    """The model of --speculative-config, if it is a whole one. The value is then taken."""
    try:
        config = json.loads((values or rest)[0])
        model = str(config["model"]) if config["method"] == "draft_model" else None
    except (ValueError, LookupError, TypeError):
        return None
    if model and not values:
        rest.popleft()
    return model


def _is_idle(flag: str, values: list[str], rest: deque[str]) -> bool:
    """Whether this is a flag of vLLM's that changes nothing. If so, its value is taken too."""
    switch = flag.replace("--no-", "--", 1)
    if switch in _IDLE_SWITCHES or flag in ("--no-enforce-eager", "--no-enable-lora"):
        return True
    if flag not in _IDLE_OPTIONS and flag not in _REFUSALS:
        return False
    if not values and rest and not rest[0].startswith("--"):
        values = [rest.popleft()]
    if flag.endswith("-sizes"):
        while rest and rest[0].isdigit():
            rest.popleft()
    refusal = _REFUSALS.get(flag)
    if refusal and not (values and values[0] in refusal.harmless):
        raise StartupError(f"vLLM's {flag} is not supported: {refusal.advice}")
    return True
