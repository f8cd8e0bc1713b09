"""Tells the Triton backend what a model will ask of it, so that it can choose its kernels."""

from collections.abc import Mapping
from typing import Any

from kvrelay.kernels.ops import AnyBackend
from kvrelay.kernels.tuner import Untuned
from kvrelay.kv.layout import KvLayout
from kvrelay.models.spec import ModelSpec
from kvrelay.models.table import Shape
from kvrelay.runtime.settings import EngineSettings


def tune_kernels(
    settings: EngineSettings,
    backend: AnyBackend,
    spec: ModelSpec,
    layout: KvLayout,
    packed: Mapping[str, Any],
    shapes: Mapping[str, Shape],
) -> None:
    """The probes borrow memory, so this comes before the KV pool. It may raise StartupError."""
    if not backend.asynchronous:
        return
    # Only here is Triton needed.
    from kvrelay.kernels.triton import TritonBackend
    from kvrelay.kernels.triton.attention_tuning import Model, Probe

    assert isinstance(backend, TritonBackend)
    if settings.kernel_tuning == "off":
        backend.tuner = Untuned()
    for slot in shapes:
        layer, stacked, _ = slot.partition(".experts_")
        experts = shapes[f"{layer}.experts_down"][0] // spec.hidden_size if stacked else 0
        backend.prepare_fp8(packed[slot], experts)
    if settings.kernel_tuning == "off":
        return
    model = Model(
        layout,
        backend.dtype,
        heads=spec.attention[0].heads // settings.tensor_parallel_size,
        windows=tuple(dict.fromkeys(attention.window for attention in spec.attention)),
        sinks=next((packed[slot] for slot in packed if slot.endswith(".sinks")), None),
    )
    # Experts have a product of their own, and an embedding is multiplied only if it is the head.
    slots = [slot for slot in shapes if ".experts_" not in slot]
    slots = [slot for slot in slots if slot != "embedding" or "head" not in shapes]
    backend.tune(Probe(model, backend.device), [packed[slot] for slot in slots])
