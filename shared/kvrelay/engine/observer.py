"""A worker's logs, spans and histograms, made from what goes into and out of its core."""

from kvrelay.protocol.actions import Action, MoverEvent
from kvrelay.protocol.messages import Message, WorkerInfo


class Observer:
    def __init__(self, info: WorkerInfo) -> None:
        self._info = info

    def see(self, item: Message | MoverEvent | Action) -> None:
        """A message received, an event from the mover, or an action of the core, as it happens."""
