"""The progress bar. It is drawn once a second, and hears of requests, never of tokens."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn


class Bar(Progress):
    def __init__(self, measurements: int) -> None:
        console = Console(stderr=True)
        super().__init__(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=console,
            refresh_per_second=1,
            transient=True,
            disable=not console.is_terminal,
        )
        self._measurements = self.add_task("measurements", total=measurements)
        self._requests = self.add_task("warming up", total=None)

    def begin(self, description: str, requests: int) -> None:
        self.reset(self._requests, description=description, total=requests)

    def end_request(self) -> None:
        self.advance(self._requests)

    def end_measurement(self) -> None:
        self.advance(self._measurements)
