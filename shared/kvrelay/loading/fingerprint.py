"""A worker's fingerprint: a hash of all that decides the bytes of its KV blocks.

Workers pair, and take over each other's requests, only if their fingerprints are equal. So the
text that is hashed is a format, which must not change from one release to the next. It has
nothing that depends on the number of ranks, so that pools of different sizes can pair.

There are two versions. Version 1 can describe only a plain dense model, and is used whenever it
can, because that is what the first release's workers send.
"""

import hashlib

import msgspec
import torch

from kvrelay.kv.layout import KvLayout
from kvrelay.models.config import ModelConfig
from kvrelay.models.spec import Llama3Scaling

_BLOCK_FORMAT = 1
"""Raise this when the bytes of a block come to mean something else."""
_SPANS_FORMAT = 1
"""Raise this when the span kernel comes to sum in another order."""


def fingerprint(
    config: ModelConfig,
    weights_digest: int,
    dtype: torch.dtype,
    products: str | None,
    layout: KvLayout,
    fixed_spans: bool,
) -> str:
    """`products` names the narrow type to which they round activations, if they do.

    `fixed_spans` is whether the worker promises the bits of attention that is summed in spans.
    """
    facts = config, weights_digest, dtype, products or "none", layout
    is_plain = config.spec.is_plain and not fixed_spans
    text = _version_1(*facts) if is_plain else _version_2(*facts, fixed_spans)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _version_2(
    config: ModelConfig,
    digest: int,
    dtype: torch.dtype,
    products: str,
    layout: KvLayout,
    fixed_spans: bool,
) -> str:
    """JSON with sorted keys. A new key must be left out wherever it changes nothing."""
    description = {
        "version": 2,
        "model": config.spec,
        "weights": {"digest": f"{digest:x}", "dtype": str(dtype), "fixed_point": products},
        "kv": {"format": _BLOCK_FORMAT, "dtype": str(layout.dtype), "tokens": layout.block_size},
    }
    if layout.windows != (None,) or layout.state:
        span_floats = layout.state and layout.state.span_floats
        description["groups"] = {"windows": layout.windows, "state_span": span_floats}
    if fixed_spans:
        description["attention"] = {"spans": _SPANS_FORMAT}
    return msgspec.json.encode(description, order="sorted").decode()


def _version_1(
    config: ModelConfig, digest: int, dtype: torch.dtype, products: str, layout: KvLayout
) -> str:
    spec, first = config.spec, config.spec.layers[0]
    attention, rope = spec.attention[0], spec.attention[0].rope
    assert rope
    scaling = "None"
    if isinstance(llama3 := rope.scaling, Llama3Scaling):
        scaling = (
            f"Llama3Scaling(factor={llama3.factor}, low_freq_factor={llama3.low_freq_factor}, "
            f"high_freq_factor={llama3.high_freq_factor}, "
            f"original_max_position_embeddings={llama3.original_max_position_embeddings})"
        )
    present = {(parameter.slot, parameter.form) for parameter in config.table}
    model = (
        f"Architecture(vocab_size={spec.vocab_size}, hidden_size={spec.hidden_size}, "
        f"intermediate_size={first.feed_forward.width}, heads={attention.heads}, "
        f"kv_heads={attention.kv_heads}, head_dim={attention.head_dim}, "
        f"windows={tuple(each.window for each in spec.attention)}, norm_eps={spec.norm_eps}, "
        f"rope_theta={rope.theta}, rope_scaling={scaling}, "
        f"qk_norm={('0.q_norm', 'norm') in present}, qkv_bias={('0.qkv', 'bias') in present}, "
        f"output_bias={('0.output', 'bias') in present}, mlp_bias={('0.down', 'bias') in present}, "
        f"tied_head={spec.tied_head})"
    )
    head_shape = f"({layout.layers}, 2, {layout.block_size}, {layout.head_dim})"
    block = f"({_BLOCK_FORMAT}, {head_shape}, {layout.dtype})"
    return f"({digest}, {model}, {dtype}, '{products}', {block})"
