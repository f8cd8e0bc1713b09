"""Finds --draft-model, checks that it can draft for the model, and says how it is to be loaded."""

import math
from pathlib import Path

import msgspec

from kvrelay.kv.footprint import blocks_for
from kvrelay.loading.checkpoint import fetch_model, locate, tokenizer_digest, tokenizer_file
from kvrelay.loading.tokenizer import token_names
from kvrelay.models.config import ModelConfig, read_config
from kvrelay.models.spec import Experts
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.settings import EngineSettings

MOST_CONTEXT = 2048
"""The draft model reads no more of a sequence, which bounds its memory and its catching up."""
_STREAMS_ON_CPU, _STREAMS_ON_GPU = 8, 16
"""How many it drafts for at once. A step of more has few rows to spare."""
ROWS_PER_STREAM = 8
"""What each of them may take in a pass, beside the rows for catching up."""


class DraftModel(msgspec.Struct, frozen=True):
    settings: EngineSettings
    """For a runner of its own, which is whole on one rank."""
    cheapness: float
    """How many of its rows take the arithmetic of one row of the model."""
    vocab_size: int
    """The model's. The two may be padded to different sizes."""


def fetch_draft_model(settings: EngineSettings) -> DraftModel | None:
    """None if there is to be none. It is refused before any weights are downloaded."""
    if not settings.draft_model or settings.speculation == "off":
        return None
    folder = locate(settings.model, settings.revision, weights=False)
    config = read_config(folder)
    context_len = config.card.context_len(settings.max_model_len)
    try:
        own_folder = locate(settings.draft_model, None, weights=False)
        own = read_config(own_folder)
        if difference := _difference(own_folder, own, folder, config):
            raise StartupError(f"its vocabulary is not that of {settings.model}: {difference}")
        cheapness = _active_weights(config) / _active_weights(own)
        limits = own.card.max_positions, own.spec.long_rope_after or MOST_CONTEXT
        own_settings = _settings(settings, min(MOST_CONTEXT, context_len, *limits), cheapness)
        fetch_model(own_settings)
    except StartupError as error:
        raise StartupError(f"--draft-model {settings.draft_model}: {error}") from error
    return DraftModel(own_settings, cheapness, config.card.vocab_size)


def _settings(settings: EngineSettings, context_len: int, cheapness: float) -> EngineSettings:
    on_cpu = settings.device == "cpu"
    streams = min(settings.max_num_seqs, _STREAMS_ON_CPU if on_cpu else _STREAMS_ON_GPU)
    # Catching up may pause streams for as long as a prompt's chunk does.
    catch_up_rows = min(context_len, math.ceil(settings.decode_prompt_tokens * cheapness))
    own = {
        "model": settings.draft_model,
        "revision": None,
        "draft_model": None,
        "tensor_parallel_size": 1,
        "deterministic": False,  # Its bits cannot reach an answer.
        "max_model_len": context_len,
        "max_num_seqs": streams,
        "max_num_batched_tokens": catch_up_rows + streams * ROWS_PER_STREAM,
        "kv_blocks": max(2, streams * blocks_for(context_len, settings.block_size)),
    }
    if on_cpu and settings.backend in ("auto", "native"):
        # Its rounding cannot reach an answer, and its speed is that of reading its weights.
        own |= {"quantization": "int8", "exact_weights": False}
    return settings.model_copy(update=own)


def _difference(folder: Path, config: ModelConfig, other: Path, others: ModelConfig) -> str | None:
    """Why an id does not mean the same to both. One of them may have added tokens at the end."""
    files = tokenizer_file(folder), tokenizer_file(other)
    if not (files[0] and files[1]):  # Dummy weights.
        sizes = config.card.vocab_size, others.card.vocab_size
        return f"it has {sizes[0]} tokens, not {sizes[1]}" if sizes[0] != sizes[1] else None
    if tokenizer_digest(folder) == tokenizer_digest(other):
        return None
    names, expected = token_names(files[0]), token_names(files[1])
    for token_id in sorted(names.keys() & expected.keys()):
        if names[token_id] != expected[token_id]:
            return f"token {token_id} is {names[token_id]!r}, not {expected[token_id]!r}"
    if min(len(names), len(expected)) < 0.99 * max(len(names), len(expected)):
        return f"it has {len(names)} tokens, not {len(expected)}"
    return None


def _active_weights(config: ModelConfig) -> float:
    """Those that a token is multiplied with."""
    mixtures = (layer.feed_forward for layer in config.spec.layers)
    chosen = next((each.chosen / each.count for each in mixtures if isinstance(each, Experts)), 1)
    return sum(
        math.prod(each.shape()) * (chosen if each.stack else 1)
        for each in config.table
        if each.slot != "embedding"
    )
