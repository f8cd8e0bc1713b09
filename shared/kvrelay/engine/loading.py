"""From settings to a model in memory. Whatever can be refused is refused before it is loaded."""

import hashlib
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from kvrelay.engine.capacity import free_host_bytes, size_pool, usable_cores
from kvrelay.kernels import native, pages
from kvrelay.kernels.backend import AnyBackend, block_shape
from kvrelay.kernels.reference import TorchBackend
from kvrelay.models.checkpoint import locate, tokenizer_digest
from kvrelay.models.config import Architecture, read_config
from kvrelay.models.decoder import Decoder, activation_bytes
from kvrelay.models.weights import Weights
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.settings import EngineSettings

# Raise this when the bytes of a block come to mean something else.
_BLOCK_LAYOUT_VERSION = 1
_LOG_INTERVAL_S = 2.0


@dataclass(frozen=True, slots=True)
class LoadedModel:
    folder: Path
    decoder: Decoder
    backend: AnyBackend
    cache: torch.Tensor
    fingerprint: str
    tokenizer: str
    context_len: int
    vocab_size: int
    description: str


def load_model(settings: EngineSettings) -> LoadedModel:
    device = _device(settings)
    config = read_config(locate(settings.model, settings.revision, weights=False))
    model, context_len = config.architecture, config.context_len(settings.max_model_len)
    folder = locate(settings.model, settings.revision, weights=True)

    # Torch only loads and copies, unless it is the backend. Its threads would spin after each call.
    torch.set_num_threads(1)
    dtype = None if settings.dtype == "auto" else getattr(torch, settings.dtype)
    weights = Weights(folder, model, dtype)
    backend = _backend(settings, device, model, weights.dtype)

    shape = block_shape(model.kv_heads, model.layers, settings.block_size, model.head_dim)
    rows = settings.max_num_batched_tokens
    weight_bytes = weights.parameters * backend.weight_bytes(weights.dtype)
    blocks = size_pool(
        settings.kv_blocks,
        context_blocks=math.ceil(context_len / settings.block_size),
        block_bytes=math.prod(shape) * backend.kv_dtype.itemsize,
        model_bytes=weight_bytes + activation_bytes(model, rows),
        free_bytes=free_host_bytes()
        if device.type == "cpu"
        else torch.cuda.mem_get_info(device)[0],
    )
    try:
        with _progress(f"Loading {settings.model}", weights.parameters) as weights.on_read:
            decoder = Decoder(model, weights, backend, rows)
        cache = _allocate((blocks, *shape), backend)
    except (MemoryError, OSError, torch.OutOfMemoryError) as error:
        cause = str(error).partition("\n")[0]
        raise StartupError(f"not enough memory for the model and its KV pool: {cause}") from error

    layout = (_BLOCK_LAYOUT_VERSION, shape, backend.kv_dtype)
    identity = (weights.digest(), model, weights.dtype, settings.quantization, layout)
    return LoadedModel(
        folder=folder,
        decoder=decoder,
        backend=backend,
        cache=cache,
        fingerprint=hashlib.sha256(repr(identity).encode()).hexdigest()[:32],
        tokenizer=tokenizer_digest(folder),
        context_len=context_len,
        vocab_size=model.vocab_size,
        description=f"{backend.description}, {str(weights.dtype).removeprefix('torch.')} weights",
    )


def _device(settings: EngineSettings) -> torch.device:
    if settings.device == "cpu":
        return torch.device("cpu")
    if settings.backend == "native":
        raise StartupError("--backend native runs only on the CPU: with CUDA, use --backend torch")
    if not torch.cuda.is_available():
        cause = "no GPU is visible" if torch.version.cuda else "this build of torch lacks it"
        raise StartupError(f"--device {settings.device} needs CUDA, but {cause}")
    index, gpus = int(settings.device.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= gpus:
        raise StartupError(f"--device {settings.device} does not exist: CUDA sees {gpus} GPUs")
    return torch.device("cuda", index)


def _backend(
    settings: EngineSettings, device: torch.device, model: Architecture, dtype: torch.dtype
) -> AnyBackend:
    threads = settings.threads or usable_cores()
    if device.type == "cuda":
        return TorchBackend(device, dtype, kv_dtype=dtype)
    if settings.backend == "torch":
        return TorchBackend(device, torch.float32, torch.float16, threads)
    if model.head_dim > native.MAX_HEAD_DIM:
        raise StartupError(
            f"the model's head_dim {model.head_dim} is above the native kernels' "
            f"{native.MAX_HEAD_DIM}: use --backend torch"
        )
    asked, supported = os.environ.get("KVRELAY_CPU_ISA"), native.instruction_sets()
    if asked and asked not in supported:
        raise StartupError(f"KVRELAY_CPU_ISA is {asked}, but this CPU runs {', '.join(supported)}")
    return native.NativeBackend(threads, asked)


def _allocate(shape: tuple[int, ...], backend: AnyBackend) -> torch.Tensor:
    if backend.device.type != "cpu":
        return torch.empty(shape, dtype=backend.kv_dtype, device=backend.device)
    memory = pages.reserve(math.prod(shape) * backend.kv_dtype.itemsize)
    return torch.from_numpy(memory).view(backend.kv_dtype).view(shape)


@contextmanager
def _progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields `advance(amount)`. A terminal gets a bar; a log gets a line now and then."""
    if sys.stderr.isatty():
        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(escape(label), total=total)
            yield lambda amount: bar.advance(task, amount)
        return
    done, reported_s = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, reported_s
        done += amount
        if done == total or time.monotonic() - reported_s >= _LOG_INTERVAL_S:
            reported_s = time.monotonic()
            print(f"{label}: {100 * done // total}%", file=sys.stderr, flush=True)

    yield advance
