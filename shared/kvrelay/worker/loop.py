"""The loop that both roles run in: the pure core, wired to ZeroMQ, NIXL, the model and the clock.

The core lives on the event loop. One thread launches steps, one waits for their results, one moves
blocks to peers and one copies them to the host tier, so none of that can hold up a message or a
heartbeat. It all goes through `Leader`, which on a worker with one rank just passes it on.
"""

import asyncio
import logging
import os
import queue
from collections.abc import Callable

from kvrelay.loading.checkpoint import commit_of
from kvrelay.protocol import capabilities
from kvrelay.protocol.actions import Closed, Copied, Refused, Send
from kvrelay.protocol.messages import (
    PROTOCOL_VERSION,
    Greeting,
    Message,
    Peer,
    RoleName,
    Severed,
    Submit,
    WorkerInfo,
)
from kvrelay.runtime.clock import HEARTBEAT_S, AwakeClock
from kvrelay.runtime.recent import Recent
from kvrelay.runtime.settings import WorkerSettings
from kvrelay.scheduling.drafting import Speculation
from kvrelay.scheduling.scheduler import Limits
from kvrelay.scheduling.step import ChunkResult, Step
from kvrelay.transport.channel import Channel
from kvrelay.worker.core import WorkerConfig, WorkerCore
from kvrelay.worker.observer import Observer
from kvrelay.worker.ranks.fanout import Fanout
from kvrelay.worker.ranks.leader import Leader, Moved
from kvrelay.worker.ranks.rank import start_thread
from kvrelay.worker.role import Engine, Role

log = logging.getLogger(__name__)


class WorkerLoop:
    def __init__(
        self,
        own_id: str,
        role_name: RoleName,
        role: Callable[[Engine], Role],
        settings: WorkerSettings,
        advertise_host: str,
        max_prompt_tokens: int,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._inbox: asyncio.Queue[Moved | list[ChunkResult] | Exception] = asyncio.Queue()
        self._steps: queue.SimpleQueue[Step] = queue.SimpleQueue()
        self._launched: queue.SimpleQueue[Callable[[], list[ChunkResult]]] = queue.SimpleQueue()
        self.channel = Channel(own_id, settings.cluster_secret, self._on_message)
        self.channel.listen(settings.host, settings.control_port, advertise_host)
        sends = self._reports_first = role_name == "prefill"
        self.ranks = Leader(own_id, settings, self._post, sends=sends)
        self.runner = runner = self.ranks.runner
        layout = runner.cache.layout
        # Ranks that have a head of the state in common also have a KV head, but not the reverse.
        heads = (layout.state or layout).model_heads
        self._fanout = Fanout(self.ranks.agents, heads, sends=sends)
        footprint = layout.footprint(runner.model.step_tokens)
        for compromise in runner.model.compromises:
            log.warning("%s", compromise)
        self._refused: Recent[str, None] = Recent(4096)
        offered = capabilities.offered_by(role_name)
        if problem := runner.grammars.problem:
            log.warning("this worker takes no request with a grammar: %s", problem)
            offered -= {capabilities.GRAMMAR}
        # Of several prefill ranks that hold one head, some may have no link to a decode rank.
        if settings.return_kv == "never" or (sends and settings.tensor_parallel_size > heads):
            offered -= {capabilities.RETURNS}
        info = WorkerInfo(
            peer=self.channel.peer,
            role=role_name,
            pid=os.getpid(),
            fingerprint=f"{PROTOCOL_VERSION}:{runner.model.fingerprint}",
            tokenizer=runner.model.tokenizer_digest,
            vocab_size=runner.model.card.vocab_size,
            context_len=runner.model.context_len,
            block_size=settings.block_size,
            block_bytes=layout.model_block_bytes,
            num_blocks=runner.cache.num_blocks,
            node=settings.node,
            capabilities=offered,
            model=settings.model,
            revision=commit_of(runner.model.folder),
            windows=footprint.windows,
            state_blocks=footprint.state_blocks,
            step_tokens=footprint.step_tokens,
            host_blocks=len(self.ranks.copier.slots),
        )
        drafter: Speculation = "model" if self.ranks.drafter else "lookup"
        config = WorkerConfig(
            Limits(
                settings.max_num_seqs,
                runner.model.step_tokens,
                max_prompt_tokens,
                runner.model.decoder.spec.long_rope_after,
                slow_steps=settings.device == "cpu",
                speculation="off" if sends or settings.speculation == "off" else drafter,
                always_drafts=settings.speculation == "always",
            ),
            max_waiting=settings.max_waiting,
            heartbeat_timeout_s=settings.heartbeat_timeout_s,
            step_timeout_s=settings.step_timeout_s,
            always_returns=settings.return_kv == "always",
        )
        self.core = WorkerCore(info, self._fanout.agent, config, role)
        self.observer = Observer(info, settings.device)
        self.clock = AwakeClock()

    async def run(self) -> None:
        """Work until cancelled. A fault on any thread is raised here."""
        for body in (self._launch, self._collect, self.ranks.mover.run, self.ranks.copier.run):
            start_thread(body, self._post)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.channel.run())
            tasks.create_task(self._read_inbox())
            while True:
                await asyncio.sleep(HEARTBEAT_S)
                self.ranks.check(self.clock.now_s())
                self.core.tick(self.clock.beat())
                self.flush()

    def flush(self) -> None:
        """Start the steps that can start, and carry out the core's actions."""
        held: list[Step] = []
        while step := self.core.next_step(self.clock.now_s()):
            # If a prompt kills a prefill worker, its frontend has to have heard that it was begun.
            (held.append if self._reports_first else self._steps.put)(step)
        for action in self.core.take_actions():
            self.observer.see(action)
            if isinstance(action, Send):
                self.channel.send(action.to, action.message)
            elif not isinstance(action, Closed):
                for rank, part in self._fanout.split(action):
                    self.ranks.do(rank, part)
        for step in held:
            self._steps.put(step)

    def _on_message(self, sender: Peer, message: Message) -> bool:
        if isinstance(message, Greeting) and self._fanout.is_broken(sender.id):
            # One pair of ranks has lost its link, but the peer is alive. As when the whole link
            # breaks, this makes the prefill side restart, which ends the other pairs' links.
            self.channel.send(sender, Severed())
        grammar = message.sampling.grammar if isinstance(message, Submit) else ""
        if grammar and not self.runner.grammars.is_prepared(grammar):
            # Compiling on the compute thread would pause every stream. To the core, the message
            # is merely late.
            compiled = self._loop.run_in_executor(None, self.ranks.prepare_grammar, grammar)
            compiled.add_done_callback(lambda _: self._deliver(sender, message))
            return True
        return self._deliver(sender, message)

    def _deliver(self, sender: Peer, message: Message) -> bool:
        self.observer.see(message)
        understood = self.core.on_message(sender, message, self.clock.now_s())
        self.flush()
        return understood

    async def _read_inbox(self) -> None:
        while True:
            item = await self._inbox.get()
            if isinstance(item, Exception):
                raise item
            if isinstance(item, list):
                self.core.finish_step(item, self.clock.now_s())
            elif isinstance(event := self._fanout.join(item.rank, item.event), Copied):
                self.core.on_copied(event, self.clock.now_s())
            elif event:
                if isinstance(event, Refused) and event.peer_id not in self._refused:
                    self._refused[event.peer_id] = None
                    log.error("not pairing with %s: %s", event.peer_id, event.reason)
                self.observer.see(event)
                self.core.on_mover(event, self.clock.now_s())
            self.flush()

    # On the other threads.

    def _post(self, item: Moved | list[ChunkResult] | Exception) -> None:
        self._loop.call_soon_threadsafe(self._inbox.put_nowait, item)

    def _launch(self) -> None:
        while True:
            self._launched.put(self.ranks.launch(self._steps.get()))

    def _collect(self) -> None:
        while True:
            self._post(self._launched.get()())
