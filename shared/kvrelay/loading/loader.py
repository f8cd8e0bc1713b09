"""From settings to a model in memory. Whatever can be refused is refused before it is loaded."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from kvrelay.kernels.ops import AnyBackend, Reduce
from kvrelay.kv.layout import KvCache
from kvrelay.loading.backends import find_device, make_backend
from kvrelay.loading.checkpoint import fetch_model, tokenizer_digest
from kvrelay.loading.fingerprint import fingerprint
from kvrelay.loading.memory import Sizing, allocate_cache, compromises, fit
from kvrelay.loading.packing import Packer
from kvrelay.loading.tuning import tune_kernels
from kvrelay.loading.waiting import fit_when_free
from kvrelay.loading.weights import open_weights
from kvrelay.models.config import ModelCard
from kvrelay.models.decoder import Decoder
from kvrelay.models.groups import kv_layout
from kvrelay.models.table import WHOLE, Shard
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.settings import EngineSettings


@dataclass(frozen=True, slots=True)
class LoadedModel:
    folder: Path
    card: ModelCard
    context_len: int
    step_tokens: int
    """--max-num-batched-tokens, or less if memory is short."""
    decoder: Decoder
    backend: AnyBackend
    cache: KvCache
    fingerprint: str
    """Equal between workers that can use each other's blocks."""
    tokenizer_digest: str
    description: str
    compromises: list[str]
    """Both are for the log."""
    gather: Callable[[int], list[int]]
    """As in `RankGroup`."""


@dataclass(frozen=True, slots=True)
class RankGroup:
    """How a rank works with the others that share its model. The default is a rank on its own."""

    shard: Shard = WHOLE
    reduce: Reduce | None = None
    gather: Callable[[int], list[int]] = lambda number: [number]
    """Waits until every rank has given a number, and returns them all."""


def load_model(
    settings: EngineSettings, group: RankGroup | None = None, beside_bytes: int = 0
) -> LoadedModel:
    """`beside_bytes` are those of a draft model that this process has loaded."""
    group = group or RankGroup()
    device = find_device(settings, group.shard.rank)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # Torch only loads and copies, unless it is the backend. Its threads would spin after each call.
    torch.set_num_threads(1)

    folder, config = fetch_model(settings)
    spec, context_len = config.spec, config.card.context_len(settings.max_model_len)
    weights = open_weights(settings, folder, config, device, group.shard)
    backend = make_backend(settings, device, spec, weights.dtype)
    layout = kv_layout(spec, backend.kv_dtype, settings.block_size, group.shard)
    packer = Packer(settings, backend, weights)
    fit_in = partial(fit, settings, device, config, weights.shapes, packer.bytes_needed, layout)
    fitting = fit_when_free(partial(fit_in, beside_bytes=beside_bytes), device)
    # One block table serves every rank, so their caches must be equally long.
    rows, blocks = min(group.gather(fitting.step_tokens)), min(group.gather(fitting.blocks))
    try:
        packed, digest = packer.pack()
        fixed_spans = tune_kernels(settings, backend, spec, layout, packed, weights.shapes)
        decoder = Decoder(spec, backend, packed, weights.shapes, rows, group.reduce, group.shard)
        cache = allocate_cache(layout, blocks, device)
    except (MemoryError, OSError, torch.OutOfMemoryError) as error:
        cause = str(error).partition("\n")[0]
        raise StartupError(f"not enough memory for the model and its KV pool: {cause}") from error

    digest = sum(group.gather(digest))
    if len(set(group.gather(int(fixed_spans)))) > 1:
        raise StartupError(
            "--deterministic chose different attention kernels on this worker's GPUs: "
            "use GPUs of one type, or start every worker with --kernel-tuning off"
        )
    rounds = backend.fp8_activations and "fp8" in weights.codes
    products, note = ("fp8", ", fp8 activations") if rounds else (backend.fixed_point, "")
    note += ", fp8 KV" * (settings.kv_cache_dtype == "fp8")
    ranks = f" on each of {group.shard.size} ranks" if group.shard.size > 1 else ""
    return LoadedModel(
        folder=folder,
        card=config.card,
        context_len=context_len,
        step_tokens=rows,
        decoder=decoder,
        backend=backend,
        cache=cache,
        fingerprint=fingerprint(config, digest, weights.dtype, products, layout, fixed_spans),
        tokenizer_digest=tokenizer_digest(folder),
        description=f"{backend.description}{ranks}, {weights.description}{note}",
        compromises=compromises(settings, Sizing(rows, blocks), layout, context_len),
        gather=group.gather,
    )
