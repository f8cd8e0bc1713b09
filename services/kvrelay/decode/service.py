"""The decode process."""

from kvrelay.decode.role import DecodeRole
from kvrelay.engine.service import serve_worker
from kvrelay.runtime.settings import WorkerSettings


def serve(settings: WorkerSettings) -> None:
    serve_worker("decode", DecodeRole, settings, settings.decode_prompt_tokens)
