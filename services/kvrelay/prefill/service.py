"""The prefill process."""

from kvrelay.engine.service import serve_worker
from kvrelay.prefill.role import PrefillRole
from kvrelay.runtime.settings import WorkerSettings


def serve(settings: WorkerSettings) -> None:
    serve_worker("prefill", PrefillRole, settings, settings.max_num_batched_tokens)
