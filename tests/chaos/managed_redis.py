"""A Redis as a provider runs it: behind one address, and able to fail over."""

import contextlib

from redis import Redis

from harness.redis_server import LocalRedis, Relay
from harness.waiting import wait_until


class ManagedRedis(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._options = "--dir", folder, "--repl-diskless-sync-delay", "0"
        # A replica would otherwise leave a dump, from which a restart would bring old data back.
        self._options += "--repl-diskless-load", "swapdb"
        self.primary = self._start()
        self._relay = self.enter_context(Relay(self.primary))
        self.url = self._relay.url

    @contextlib.contextmanager
    def failed_over(self):
        """No write is lost. Meanwhile the old primary keeps its connections, as a replica."""
        old, new = self.primary, self._start()
        with Redis.from_url(old.url) as first, Redis.from_url(new.url) as second:
            second.replicaof(old.host, old.port)
            wait_until(lambda: first.info().get("slave0", {}).get("state") == "online", "a replica")
            first.execute_command("FAILOVER")
            wait_until(lambda: second.info()["role"] == "master", "the failover")
        self.primary = self._relay.target = new
        yield
        old.stop()

    def _start(self):
        return self.enter_context(LocalRedis(*self._options))
