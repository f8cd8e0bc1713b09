"""The decode process."""

from kvrelay.decode.role import DecodeRole
from kvrelay.runtime.settings import WorkerSettings
from kvrelay.worker.service import serve_worker


def serve(settings: WorkerSettings) -> None:
    serve_worker("decode", DecodeRole, settings, settings.decode_prompt_tokens)
