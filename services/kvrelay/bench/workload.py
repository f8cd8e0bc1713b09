"""What all workloads share. Each takes its shape from the settings, and can run many times."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from kvrelay.bench.client import Client
from kvrelay.bench.prompts import Prompts
from kvrelay.bench.results import Run
from kvrelay.bench.settings import MeasureSettings
from kvrelay.bench.summary import Targets, known, summarize

Measured = dict[str, float | None]


@dataclass(frozen=True, slots=True)
class Context:
    client: Client
    prompts: Prompts
    run: Run
    """Filled in as the workload goes, so that an interruption loses little."""
    announce: Callable[[str], None]
    """Says that another round of `requests` begins."""
    repeat: int


class Workload(ABC):
    lengths: tuple[int, int]
    """Of ordinary prompts and answers."""
    shape: str
    requests: int
    real_text = False

    def __init__(self, settings: MeasureSettings) -> None:
        self.settings = settings
        self.lengths = (
            settings.prompt_tokens or self.lengths[0],
            settings.output_tokens or self.lengths[1],
        )
        self.targets = Targets(settings.ttft_target_s, settings.pause_target_ms)
        self.plan()

    @abstractmethod
    def plan(self) -> None:
        """Sets `shape` and `requests`."""

    @abstractmethod
    async def send(self, context: Context) -> Measured: ...

    async def measure(self, context: Context) -> None:
        try:
            context.run.figures = known(await self.send(context))
        finally:
            context.run.summary = summarize(context.client.streams)
