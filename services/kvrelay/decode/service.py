"""The decode process."""

from kvrelay.decode.role import DecodeRole
from kvrelay.engine.service import serve_worker
from kvrelay.runtime.settings import WorkerSettings

# Prompt tokens that a step may carry beside its streams, which wait for them.
_CPU_PROMPT_TOKENS = 32
_GPU_PROMPT_TOKENS = 512


def serve(settings: WorkerSettings) -> None:
    prompt_tokens = _CPU_PROMPT_TOKENS if settings.device == "cpu" else _GPU_PROMPT_TOKENS
    serve_worker("decode", DecodeRole, settings, prompt_tokens)
