"""What the number formats cost in accuracy, against transformers in fp32.

python -m benchmarks.accuracy [--model M] [--text FILE] [--windows 8] [--length 512] [--fp8]

The default text is the language reference that comes with Python.
"""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvrelay.kernels.ops import Placement
from kvrelay.loading.loader import load_model
from kvrelay.models.decoder import Rows
from kvrelay.runtime.settings import DEFAULT_MODEL, EngineSettings

Logits = Callable[[list[int]], torch.Tensor]

FORMATS: dict[str, dict[str, Any]] = {
    "--exact-weights": {"exact_weights": True},
    "default": {},
    "--quantization int8": {"quantization": "int8"},
}
_WEIGHTS, _ACTIVATIONS = {"quantization": "fp8"}, {"fp8_activations": "on"}
_KV = {"kv_cache_dtype": "fp8"}
FP8_FORMATS: dict[str, dict[str, Any]] = {
    name: {"backend": "torch"} | options
    for name, options in (
        ("no fp8", {}),
        ("weights", _WEIGHTS),
        ("weights, activations", _WEIGHTS | _ACTIVATIONS),
        ("KV", _KV),
        ("weights, KV", _WEIGHTS | _KV),
        ("weights, activations, KV", _WEIGHTS | _ACTIVATIONS | _KV),
    )
}


def ours(model: str, length: int, **options: Any) -> Logits:
    blocks = math.ceil(length / 16) + 1
    loaded = load_model(EngineSettings(model=model, kv_blocks=blocks, **options))
    rows, table = np.arange(length, dtype=np.int32), np.arange(blocks, dtype=np.int32)[None]
    placement = Placement(table, np.zeros_like(rows), rows)
    out = loaded.backend.empty(length, loaded.card.vocab_size)

    def logits(tokens: list[int]) -> torch.Tensor:
        batch = Rows(np.array(tokens, np.int32), placement, rows, rows)
        loaded.decoder.head(loaded.decoder.forward(batch, loaded.cache, None), out)
        return torch.tensor(loaded.backend.download(out))

    return logits


def reference(model: str, *, bf16_inputs: bool = False) -> Logits:
    """With `bf16_inputs`, products are rounded as by the CPU's bf16 instructions."""
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for module in network.modules():
        if bf16_inputs and isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16().float())
    return lambda tokens: network(torch.tensor([tokens])).logits[0]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--windows", type=int, default=8, help="spread evenly over the text")
    parser.add_argument("--length", type=int, default=512, help="tokens in each window")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--default-only", action="store_true", help="for a large model")
    which.add_argument("--fp8", action="store_true", help="FP8's formats, on the torch backend")
    arguments = parser.parse_args()
    model, length, threads = arguments.model, arguments.length, torch.get_num_threads()
    text = arguments.text.read_text("utf-8-sig") if arguments.text else "".join(topics.values())
    ids = AutoTokenizer.from_pretrained(model)(text, verbose=False).input_ids
    if len(ids) < arguments.windows * length:
        parser.error(f"the text has only {len(ids)} tokens: lower --windows or --length")
    starts = np.linspace(0, len(ids) - length, arguments.windows, dtype=int)
    windows = [ids[start : start + length] for start in starts]

    formats = FP8_FORMATS if arguments.fp8 else FORMATS
    if arguments.default_only:
        formats = {"default": {}}
    candidates = {name: ours(model, length, **options) for name, options in formats.items()}
    if formats is FORMATS:
        candidates["transformers, bf16 inputs"] = reference(model, bf16_inputs=True)
    torch.set_num_threads(threads)
    exact, truth = reference(model), []
    errors: dict[str, list[torch.Tensor]] = {name: [] for name in candidates}
    for window in windows:
        given = torch.tensor(window[1:])[:, None]
        expected = exact(window)[:-1].log_softmax(-1)
        truth.append(expected.gather(1, given))
        for name, logits in candidates.items():
            error = logits(window)[:-1].log_softmax(-1) - expected
            divergence = -(expected.exp() * error).sum(-1, keepdim=True)
            errors[name].append(torch.hstack([error.gather(1, given), divergence]))

    perplexity = math.exp(-torch.cat(truth).mean())
    print(f"{model}: perplexity {perplexity:.3f} on {len(torch.cat(truth))} tokens")
    print(f"{'':<28}{'perplexity':>12}{'mean KL':>12}{'logprob error: mean':>22}{'worst':>8}")
    for name, parts in errors.items():
        error, divergence = torch.cat(parts).T
        print(
            f"{name:<28}{math.expm1(-error.mean()):>+12.3%}{divergence.mean():>12.1e}"
            f"{error.abs().mean():>22.4f}{error.abs().max():>8.3f}"
        )


if __name__ == "__main__":
    main()
