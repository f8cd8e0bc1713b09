"""Runs a container's command as a local process, with this checkout in the image's place."""

import contextlib
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from harness.http import get
from harness.ports import free_port
from harness.waiting import wait_until
from kvrelay.cli.private_redis import find_redis_server
from tests.deploy.tools import ROOT, attempt, tool, unavailable
from tests.support.namespaces import Network

OWN_ADDRESS = "<the container's address>"


@dataclass(frozen=True)
class Container:
    name: str
    command: list[str]
    env: dict[str, str]
    user: int
    volumes: dict[str, str]
    """A volume's name for each mount path. Containers that give one name share the folder."""
    port: int | None = None
    service: str | None = None
    """The host name at which the others reach `port`."""


@dataclass
class Running:
    container: Container
    address: str
    port: int
    env: dict[str, str]
    log_path: Path
    process: subprocess.Popen
    in_network: list[str]

    @property
    def url(self):
        return f"http://{self.address}:{self.port}"

    @property
    def log(self):
        return self.log_path.read_text()

    def exec(self, command):
        return subprocess.run(
            [*self.in_network, *command], env=self.env, capture_output=True, text=True, timeout=60
        )

    def wait_for(self, condition, what):
        def holds():
            assert self.process.poll() is None, f"{self.container.name} exited:\n{self.log}"
            return condition()

        return wait_until(holds, f"{what} of {self.container.name}")

    def wait_for_probe(self, path):
        def passes():
            with contextlib.suppress(httpx.TransportError):
                return get(self.url + path, timeout=1).status_code == 200

        self.wait_for(passes, path)

    def wait_for_success(self):
        assert self.process.wait(120) == 0, f"{self.container.name} failed:\n{self.log}"


class _Engine(contextlib.AbstractContextManager):
    def __init__(self, folder, env=()):
        """`env` is for every container, unless its own says otherwise."""
        self._folder, self._running, self._exits = folder, [], contextlib.ExitStack()
        self._env = dict(env)

    def start(self, container):
        own = self._folder / f"{container.name}-{len(self._running)}"
        own.mkdir()
        own.chmod(0o777)
        folders = {}
        for path, volume in container.volumes.items():
            folders[path] = self._folder / volume if volume else own / Path(path).name
            folders[path].mkdir(exist_ok=True)
            folders[path].chmod(0o777)

        def moved(text):
            for path, folder in folders.items():
                # The tests' own files may be under /tmp too, and stay where they are.
                if text == path or (text.startswith(f"{path}/") and path != "/tmp"):
                    return str(folder) + text.removeprefix(path)
            return text

        programs = [Path(sys.executable).parent, Path(find_redis_server()).parent, ROOT / "deploy"]
        env = self._env | {name: moved(value) for name, value in container.env.items()}
        env["PATH"] = os.pathsep.join([*map(str, programs), os.environ["PATH"]])
        env["TMPDIR"] = moved("/tmp")
        command = [moved(word) for word in container.command]
        address, port, in_network, command = self._place(container, own.name, command, env)
        env = {name: value.replace(OWN_ADDRESS, address) for name, value in env.items()}
        with (own / "log").open("w") as log:
            process = subprocess.Popen(
                [*in_network, *command], env=env, cwd=own, stdout=log, stderr=subprocess.STDOUT
            )
        self._running.append(
            Running(container, address, port, env, own / "log", process, in_network)
        )
        return self._running[-1]

    def __exit__(self, *error):
        with self._exits:
            for running in reversed(self._running):
                if running.process.poll() is None:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        for child in psutil.Process(running.process.pid).children(recursive=True):
                            child.kill()
                    running.process.kill()
                running.process.wait()
        crashes = [running.log for running in self._running if "Traceback" in running.log]
        assert not crashes, crashes[0][-4000:]


class Loopback(_Engine):
    """Needs no privilege. Every address becomes 127.0.0.1, and every port a free one."""

    def __init__(self, folder, env=()):
        super().__init__(folder, env)
        self._services = {}

    def _place(self, container, hostname, command, env):
        port = free_port()
        if container.service:
            self._services[f"{container.service}:{container.port}"] = f"127.0.0.1:{port}"
        for service, local in self._services.items():
            env |= {name: value.replace(service, local) for name, value in env.items()}
        if command[0] == "redis-server":
            command += ["--bind", "127.0.0.1", "--port", str(port)]
        elif "KVRELAY_PORT" in env:
            env |= {"KVRELAY_HOST": "127.0.0.1", "KVRELAY_PORT": str(port)}
            env.pop("KVRELAY_CONTROL_PORT", None)
        return "127.0.0.1", port, [], command


class Namespaces(_Engine):
    """Addresses, names and ports stay as they are written.

    Each container has its own network, PID, IPC, mount and host-name namespaces, and runs as its
    own user. Its one capability lets it read this checkout. The test itself joins that network.
    """

    _SET_UP = """
        echo "$1" >/proc/sys/kernel/hostname
        mount --bind "$2" /etc/hosts
        mount -t tmpfs shm /dev/shm
        shift 2
        exec "$@"
    """
    _UNSHARE = ("--pid", "--ipc", "--uts", "--mount-proc", "--kill-child")

    def __enter__(self):
        self._setpriv = tool("setpriv")
        if (refusal := attempt("unshare", *self._UNSHARE, "true")).returncode:
            unavailable(f"cannot make a container's namespaces: {refusal.stderr.strip()}")
        self._hosts = self._folder / "hosts"
        self._hosts.write_text("127.0.0.1 localhost\n")
        self._network = self._exits.enter_context(Network())
        self._exits.enter_context(self._network.host().entered())
        return self

    def _place(self, container, hostname, command, env):
        host = self._network.host()
        with self._hosts.open("a") as hosts:
            hosts.write(f"{host.address} {hostname} {container.service or ''}\n")
        command = [
            *(tool("unshare"), *self._UNSHARE),
            *("sh", "-ec", self._SET_UP, "sh", hostname, str(self._hosts)),
            *(self._setpriv, f"--reuid={container.user}", f"--regid={container.user}"),
            *("--clear-groups", "--no-new-privs", "--pdeathsig=keep"),
            *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
            *command,
        ]
        return host.address, container.port, ["ip", "netns", "exec", host.namespace], command
