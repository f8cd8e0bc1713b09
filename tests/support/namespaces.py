"""Several hosts on one machine: network namespaces on a bridge that reaches nothing else."""

import contextlib
import ctypes
import os
import secrets
import shutil
import subprocess
from pathlib import Path

import pytest

_CLONE_NEWNET = 0x40000000


def _ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


def _enter(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")


class Host:
    def __init__(self, switch, number):
        self.namespace, self.address = f"{switch}-{number}", f"10.77.0.{number}"
        self._switch, self._port = switch, f"port{number}"

    def plug_in(self):
        peer = ["peer", "name", "eth0", "netns", self.namespace]
        _ip("-n", self._switch, "link", "add", self._port, "type", "veth", *peer)
        _ip("-n", self._switch, "link", "set", self._port, "up")
        _ip("-n", self.namespace, "address", "add", f"{self.address}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            _ip("-n", self.namespace, "link", "set", device, "up")
        self.heal()

    def cut(self):
        """Lose every packet to and from this host, with no sign of it at either end."""
        _ip("-n", self._switch, "link", "set", self._port, "nomaster")

    def heal(self):
        _ip("-n", self._switch, "link", "set", self._port, "master", "bridge0")

    @contextlib.contextmanager
    def slow(self, bits_per_s, *, loopback=False):
        """Meanwhile the link to this host, or its own loopback, carries no more than this."""
        namespace, device = (self.namespace, "lo") if loopback else (self._switch, self._port)
        tc, where = ["tc", "-n", namespace, "qdisc"], ["dev", device, "root"]
        shape = ["tbf", "rate", f"{bits_per_s}bit", "burst", "80kb", "latency", "200ms"]
        subprocess.run([*tc, "add", *where, *shape], check=True)
        try:
            yield
        finally:
            subprocess.run([*tc, "delete", *where], check=True)

    @contextlib.contextmanager
    def impatient(self):
        """Meanwhile this host's TCP gives up on a silent peer in seconds, not in 15 minutes."""
        retries = Path("/proc/sys/net/ipv4/tcp_retries2")  # Each namespace has its own.
        with self.entered():
            before = retries.read_text()
            retries.write_text("4")
        try:
            yield
        finally:
            with self.entered():
                retries.write_text(before)

    @contextlib.contextmanager
    def entered(self):
        """Sockets, threads and processes that this thread makes meanwhile are on this host."""
        with (
            open("/proc/thread-self/ns/net") as before,
            open(f"/run/netns/{self.namespace}") as inside,
        ):
            _enter(inside)
            try:
                yield self
            finally:
                _enter(before)


def _unavailable(reason):
    (pytest.fail if os.environ.get("CI_REQUIRE_TOOLS") == "1" else pytest.skip)(reason)


class Network(contextlib.AbstractContextManager):
    """Skips the test on a machine that cannot make namespaces, unless CI_REQUIRE_TOOLS is 1."""

    def __init__(self):
        if os.geteuid() != 0 or not shutil.which("ip"):
            _unavailable("network namespaces need root and iproute2")
        self._switch = f"kvrelay-{secrets.token_hex(3)}"
        try:
            _ip("netns", "add", self._switch)
        except subprocess.CalledProcessError as error:
            _unavailable(f"cannot make a network namespace: {error.stderr.decode().strip()}")
        self._namespaces = [self._switch]
        _ip("-n", self._switch, "link", "add", "bridge0", "type", "bridge")
        _ip("-n", self._switch, "link", "set", "bridge0", "up")

    def host(self):
        host = Host(self._switch, len(self._namespaces))
        _ip("netns", "add", host.namespace)
        self._namespaces.append(host.namespace)
        host.plug_in()
        return host

    def __exit__(self, *error):
        for namespace in self._namespaces:
            _ip("netns", "delete", namespace)
