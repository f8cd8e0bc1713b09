"""Collects what a worker's pure logic wants done."""

from collections import defaultdict

from kvrelay.protocol.actions import Action, Send
from kvrelay.protocol.messages import Message, Output, Peer, Report


class Outbox:
    def __init__(self) -> None:
        self._actions: list[Action] = []
        self._reports: defaultdict[Peer, list[Report]] = defaultdict(list)

    def do(self, action: Action) -> None:
        self._actions.append(action)

    def send(self, to: Peer, message: Message) -> None:
        self._actions.append(Send(to, message))

    def report(self, frontend: Peer, report: Report) -> None:
        self._reports[frontend].append(report)

    def take(self) -> list[Action]:
        """Everything since the last call. Reports go first, as one message for each frontend."""
        outputs = [Send(to, Output(tuple(reports))) for to, reports in self._reports.items()]
        actions = [*outputs, *self._actions]
        self._actions = []
        self._reports.clear()
        return actions
