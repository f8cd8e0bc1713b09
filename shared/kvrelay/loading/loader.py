"""From settings to a model in memory. Whatever can be refused is refused before it is loaded."""

import hashlib
import logging
import math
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

from kvrelay.kernels import pages
from kvrelay.kernels.ops import AnyBackend, Reduce, block_shape
from kvrelay.loading.backends import find_device, fixed_point, make_backend
from kvrelay.loading.checkpoint import locate, tokenizer_digest
from kvrelay.loading.memory import (
    free_host_bytes,
    gpu_headroom_bytes,
    size_gpu_pool,
    size_pool,
)
from kvrelay.loading.sharing import Sharing
from kvrelay.loading.weights import CheckpointWeights, DummyWeights, Weights
from kvrelay.models.config import ModelConfig, read_config
from kvrelay.models.decoder import Decoder, activation_bytes
from kvrelay.models.shard import WHOLE, Shard, check_divisible
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.settings import EngineSettings

log = logging.getLogger(__name__)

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
    kv_heads: int
    """Of the whole model. The cache holds this rank's."""


@dataclass(frozen=True, slots=True)
class Team:
    """How a rank works with the others that share its model. The default is a rank on its own."""

    shard: Shard = WHOLE
    reduce: Reduce | None = None
    gather: Callable[[int], list[int]] = lambda number: [number]
    """Waits until every rank has given a number, and returns them all."""


def prepare(settings: EngineSettings) -> tuple[Path, ModelConfig]:
    """Check the settings against the machine and the model's config, and then fetch the model."""
    find_device(settings)
    folder = locate(settings.model, settings.revision, weights=False)
    config = read_config(folder)
    config.context_len(settings.max_model_len)
    check_divisible(config.architecture, settings.tensor_parallel_size)
    if settings.load_format != "dummy":
        folder = locate(settings.model, settings.revision, weights=True)
    return folder, config


def load_model(settings: EngineSettings, team: Team | None = None) -> LoadedModel:
    team = team or Team()
    folder, config = prepare(settings)
    device = find_device(settings, team.shard.rank)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    whole, context_len = config.architecture, config.context_len(settings.max_model_len)
    model = team.shard.of(whole)

    # Torch only loads and copies, unless it is the backend. Its threads would spin after each call.
    torch.set_num_threads(1)
    weights = _weights(settings, folder, config, device, team.shard)
    backend = make_backend(settings, device, model, weights.dtype, team.shard.size)
    sharing = Sharing(settings, backend, weights)

    shape = block_shape(model.kv_heads, model.layers, settings.block_size, model.head_dim)
    rows = settings.max_num_batched_tokens
    model_bytes = activation_bytes(model, rows)
    if not sharing.found:
        model_bytes += int(weights.parameters * backend.weight_bytes(weights.dtype))
    if team.shard.size > 2:  # A sum in rank order holds every rank's term.
        model_bytes += team.shard.size * rows * model.hidden_size * backend.kv_dtype.itemsize
    block_bytes = math.prod(shape) * backend.kv_dtype.itemsize
    # One block table serves every rank, so their pools must be equally long.
    blocks = min(team.gather(_count_blocks(settings, device, config, model_bytes, block_bytes)))
    try:
        with (
            sharing.packing(),
            _progress(f"Loading {settings.model}", weights.parameters, team) as weights.on_read,
        ):
            decoder = Decoder(model, weights, backend, rows, team.reduce)
        cache = _allocate((blocks, *shape), backend)
    except (MemoryError, OSError, torch.OutOfMemoryError) as error:
        cause = str(error).partition("\n")[0]
        raise StartupError(f"not enough memory for the model and its KV pool: {cause}") from error

    # Nothing here depends on the number of ranks, so pools of different sizes can pair.
    digest = sum(team.gather(weights.digest()))
    layout = (_BLOCK_LAYOUT_VERSION, shape[1:], backend.kv_dtype)
    identity = (
        digest,
        whole,
        weights.dtype,
        fixed_point(settings, weights.dtype) or "none",
        layout,
    )
    kind = str(weights.dtype).removeprefix("torch.")
    kind = f"dummy {kind}" if settings.load_format == "dummy" else kind
    ranks = f" on each of {team.shard.size} ranks" if team.shard.size > 1 else ""
    return LoadedModel(
        folder=folder,
        decoder=decoder,
        backend=backend,
        cache=cache,
        fingerprint=hashlib.sha256(repr(identity).encode()).hexdigest()[:32],
        tokenizer=tokenizer_digest(folder),
        context_len=context_len,
        vocab_size=model.vocab_size,
        description=f"{backend.description}{ranks}, {kind} weights",
        kv_heads=whole.kv_heads,
    )


def _weights(
    settings: EngineSettings, folder: Path, config: ModelConfig, device: torch.device, shard: Shard
) -> Weights:
    dtype = None if settings.dtype == "auto" else getattr(torch, settings.dtype)
    if settings.load_format != "dummy":
        return CheckpointWeights(folder, config.architecture, dtype, shard)
    declared = {"float16": torch.float16, "float32": torch.float32}.get(config.dtype or "")
    return DummyWeights(config.architecture, dtype or declared or torch.bfloat16, device, shard)


def _count_blocks(
    settings: EngineSettings,
    device: torch.device,
    config: ModelConfig,
    model_bytes: int,
    block_bytes: int,
) -> int:
    """Both sizes are one rank's."""
    ranks = settings.tensor_parallel_size
    if device.type == "cpu":
        context_len = config.context_len(settings.max_model_len)
        return size_pool(
            settings.kv_blocks,
            context_blocks=math.ceil(context_len / settings.block_size),
            block_bytes=ranks * block_bytes,
            model_bytes=ranks * model_bytes,
            free_bytes=free_host_bytes(),
        )
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    headroom_bytes = gpu_headroom_bytes(settings.max_num_seqs, config.vocab_size, ranks)
    return size_gpu_pool(
        settings.kv_blocks,
        block_bytes=block_bytes,
        model_bytes=model_bytes + headroom_bytes,
        share=settings.gpu_memory_utilization,
        free_bytes=free_bytes,
        total_bytes=total_bytes,
    )


def _allocate(shape: tuple[int, ...], backend: AnyBackend) -> torch.Tensor:
    if backend.device.type != "cpu":
        # This returns what loading left behind, and gives the pool an allocation of its own.
        torch.cuda.empty_cache()
        return torch.zeros(shape, dtype=backend.kv_dtype, device=backend.device)
    memory = pages.reserve(math.prod(shape) * backend.kv_dtype.itemsize)
    return torch.from_numpy(memory).view(backend.kv_dtype).view(shape)


@contextmanager
def _progress(label: str, total: int, team: Team) -> Iterator[Callable[[int], None]]:
    """Yields `advance(amount)`. A terminal gets a bar; a log gets a line now and then."""
    if team.shard.rank:
        yield lambda amount: None
        return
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
            log.info("%s: %d%%", label, 100 * done // total)

    yield advance
