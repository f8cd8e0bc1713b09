"""The prefill process."""

from kvrelay.prefill.role import PrefillRole
from kvrelay.runtime.settings import WorkerSettings
from kvrelay.worker.service import serve_worker


def serve(settings: WorkerSettings) -> None:
    serve_worker("prefill", PrefillRole, settings, settings.max_num_batched_tokens)
