"""The links between workers, as unkind as the real mover's guarantees allow.

A write cannot be cancelled. It reads each source block at the last moment, lands block by block,
may overtake other writes, and may outlive its sender until the receiver has reported `Gone`.
"""

from dataclasses import dataclass

from kvrelay.protocol.actions import Connect, Gone, Landed, Linked, Write, Written
from tests.simulation.invariants import check_granted
from tests.simulation.network import LATENCY_S

LATEST_WRITE_S = 3.0


@dataclass(eq=False)
class _Remote:
    worker: object
    heard: bool = False
    reset: bool = False
    broken: bool = False
    """The mover has noticed a reset or a death."""


class Mover:
    def __init__(self, world, owner):
        self._world = world
        self._owner = owner
        self._remotes = {}
        self._gone = set()
        self._cut = set()
        self.writes = {}
        """Those not yet reported as written, and the memory from which each takes its blocks."""

    def do(self, action):
        if isinstance(action, Connect):
            self._connect(action.peer_id)
        elif isinstance(action, Write):
            self._write(action)

    def reset(self, other):
        """Break the connection between two live workers. False if there is none."""
        if other.id not in self._remotes:
            return False
        self._remotes[other.id].reset = True
        if theirs := other.mover._remotes.get(self._owner.id):
            theirs.reset = True
        return True

    def cut(self, other):
        """Close a connection from this side, as after a failed write. The other's writes go on."""
        if self.reset(other):
            self._cut.add(other.id)
        return other.id in self._cut

    def probe(self):
        """Try each connection, and return the events that this gives."""
        events, owner = [], self._owner
        for peer_id, remote in list(self._remotes.items()):
            peer = remote.worker
            if remote.broken:
                del self._remotes[peer_id]
                if remote.heard:
                    self._gone.add(peer_id)
                    events.append(Gone(peer_id, disconnected=peer_id not in self._cut))
            elif self._world.network.cut_for_s(owner, peer):
                continue
            elif not peer.alive or remote.reset:
                remote.broken = True
                events += [self._fail(w) for w in list(self.writes) if w.peer_id == peer_id]
            elif not peer.frozen and (ours := peer.mover._remotes.get(owner.id)) and not ours.reset:
                remote.heard = ours.heard = True
                events.append(Linked(peer_id, bytes_per_s=self._world.scenario.bytes_per_s))
        return events

    def _connect(self, peer_id):
        if peer_id in self._remotes or peer_id in self._gone:
            return
        peer = self._world.everyone[peer_id]
        self._remotes[peer_id] = _Remote(peer)
        if self._owner.id in peer.mover._remotes:
            for worker in self._owner, peer:
                worker.later(self._world.rng.random() * LATENCY_S, worker.probe)

    def _write(self, write):
        memory = self.writes[write] = list(self._owner.model.memory)
        remote = self._remotes.get(write.peer_id)
        if remote is None or remote.broken:
            self._owner.later(0, self._report, write, False)
            return
        pairs = list(zip(write.sources, write.targets, strict=True))
        self._world.rng.shuffle(pairs)
        self._world.timeline.after(self._delay_s(), self._land, write, remote.worker, memory, pairs)

    def _delay_s(self):
        world, noise = self._world, self._world.scenario.noise
        if world.timeline.now_s < noise.until_s and world.rng.random() < noise.late_write:
            world.tally["writes delayed"] += 1
            return world.rng.random() ** 2 * LATEST_WRITE_S
        return world.rng.random() * LATENCY_S

    def _land(self, write, receiver, memory, pairs):
        world, owner = self._world, self._owner
        if not receiver.alive or owner.id not in {*receiver.mover._remotes, *receiver.mover._cut}:
            return
        wait_s = world.network.cut_for_s(owner, receiver)
        if not wait_s:
            count = world.rng.choice((1, len(pairs)))
            for source, target in pairs[:count]:
                receiver.copier.check_landing(target)
                check_granted(receiver.core, write.room, target)
                receiver.model.memory[target][:] = memory[source]
            pairs = pairs[count:]
            world.tally["blocks landed from the dead"] += 0 if owner.alive else count
        if pairs:
            world.timeline.after(
                wait_s + self._delay_s(), self._land, write, receiver, memory, pairs
            )
        else:
            landed = Landed(owner.id, write.room, write.index)
            receiver.later(world.rng.random() * LATENCY_S, receiver.on_mover, landed)
            owner.later(world.rng.random() * LATENCY_S, self._report, write, True)

    def _report(self, write, ok):
        if self.writes.pop(write, None):
            self._owner.on_mover(Written(write.room, write.index, ok))

    def _fail(self, write):
        """What the write has already read may still land, but it reads no more."""
        memory = self.writes.pop(write)
        memory[:] = [block[:] for block in memory]
        return Written(write.room, write.index, ok=False)
