"""Tells the Triton backend what a model will ask of it, so that it can choose its kernels."""

import gc
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from kvrelay.kernels.ops import AnyBackend
from kvrelay.kernels.tuner import Untuned
from kvrelay.kv.layout import KvLayout
from kvrelay.models.spec import ModelSpec
from kvrelay.models.table import Shape
from kvrelay.runtime.errors import StartupError, first_line
from kvrelay.runtime.settings import EngineSettings

log = logging.getLogger(__name__)


def tune_kernels(
    settings: EngineSettings,
    backend: AnyBackend,
    spec: ModelSpec,
    layout: KvLayout,
    packed: Mapping[str, Any],
    shapes: Mapping[str, Shape],
) -> bool:
    """Whether the choice decides the bits of answers: attention will be summed in fixed spans.

    The probes borrow memory, so this comes before the KV pool. It may raise StartupError.
    """
    if not backend.asynchronous:
        return False
    # Only here is Triton needed.
    from kvrelay.kernels.triton import TritonBackend
    from kvrelay.kernels.triton.attention_tuning import Model, Probe

    assert isinstance(backend, TritonBackend)

    def prepare_fp8() -> None:
        for slot in fp8_slots(settings, shapes):
            layer, stacked, _ = slot.partition(".experts_")
            experts = shapes[f"{layer}.experts_down"][0] // spec.hidden_size if stacked else 0
            backend.prepare_fp8(packed[slot], experts)

    if settings.kernel_tuning == "off":
        backend.tuner = Untuned()
        prepare_fp8()
        return False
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
    with _naming_the_way_out():
        prepare_fp8()
        backend.tune(Probe(model, backend.device), [packed[slot] for slot in slots])
    if backend.device.type == "cuda":
        gc.collect()  # A probe that is left in a cycle would keep memory that the pool needs.
    return settings.deterministic and backend.attention_kernels.prompts is not None


def fp8_slots(settings: EngineSettings, slots: Iterable[str]) -> list[str]:
    """Those that may take the tensor cores. The others widen their FP8 weights.

    Every rank multiplies by the whole head, and must draw the same tokens from it. So no rank's
    clock may choose that kernel, as it would without `--deterministic`.
    """
    may_differ = settings.tensor_parallel_size > 1 and not settings.deterministic
    return [slot for slot in slots if not (may_differ and slot == "head")]


@contextmanager
def _naming_the_way_out() -> Iterator[None]:
    """A candidate that faults on the GPU cannot be dropped, since every later call fails too."""
    try:
        yield
    except (StartupError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        log.exception("Tuning failed")
        cause = first_line(error)
        raise StartupError(
            f"tuning the kernels failed ({type(error).__name__}: {cause}): try --kernel-tuning off"
        ) from error
