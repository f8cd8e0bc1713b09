"""A real Redis for tests."""

import contextlib
import os
import select
import socket
import socketserver
import subprocess
import threading

from redis import Redis

from harness.ports import free_port
from harness.waiting import wait_until
from kvrelay.cli.private_redis import find_redis_server


class LocalRedis:
    """A server that saves nothing, so that it restarts empty."""

    def __init__(self, *options, host="127.0.0.1", port=None):
        self.host, self.port = host, port or free_port()
        self.url = f"redis://{host}:{self.port}/0"
        program = find_redis_server()
        assert program, "the tests need redis-server, which `make install` provides"
        self._command = [program, "--bind", host, "--port", str(self.port), "--save", "", *options]

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(self._listens, "Redis to listen")

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _listens(self):
        assert self.process.poll() is None, "Redis exited"
        with socket.socket() as probe:
            return probe.connect_ex((self.host, self.port)) == 0

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()


class Relay(socketserver.ThreadingTCPServer):
    """A managed Redis's address. New connections go to `target`, and open ones stay put."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), None)
        self.target, self.url = target, f"redis://127.0.0.1:{self.server_address[1]}/0"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def finish_request(self, client, _):
        address = self.target.host, self.target.port
        with contextlib.suppress(OSError), socket.create_connection(address) as server:
            other = {client: server, server: client}
            for each in other:
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := (source := select.select(other, [], [])[0][0]).recv(65536):
                other[source].sendall(data)

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


def fill(url, full=True):
    """Leave a Redis with no memory to spare, as another program's data would, or undo that."""
    with Redis.from_url(url) as client:
        client.config_set("maxmemory", 400_000 if full else 0)


def docker_answers():
    if not os.environ.get("DOCKER_HOST") and not os.path.exists("/var/run/docker.sock"):
        return False
    import docker

    try:
        return docker.from_env(timeout=3).ping()
    except (docker.errors.DockerException, OSError):
        return False


@contextlib.contextmanager
def any_redis():
    """The address of a Redis: in a container where Docker answers, else a local process."""
    if docker_answers():
        from testcontainers.redis import RedisContainer

        with RedisContainer("redis:7.0") as container:
            yield f"redis://{container.get_container_host_ip()}:{container.get_exposed_port(6379)}"
    else:
        with LocalRedis() as server:
            yield f"redis://{server.host}:{server.port}"
