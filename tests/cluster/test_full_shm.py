"""Workers on a host whose /dev/shm is full. Each gets one of its own, in a mount namespace."""

import subprocess

from harness.cluster import KVRELAY
from harness.requests import ANY, prompt
from tests.deploy.tools import unavailable

_FILL = 'mount -t tmpfs -o size=4k none /dev/shm && head -c 4096 /dev/zero >/dev/shm/a && exec "$@"'
WITH_FULL_SHM = ["unshare", "--mount", "--propagation", "private", "sh", "-c", _FILL, "sh"]


def test_a_worker_starts_without_sharing_and_says_so(cluster):
    if subprocess.run([*WITH_FULL_SHM, "true"], capture_output=True).returncode:
        unavailable("cannot make a mount namespace")
    workers = [
        cluster.start(role, program=WITH_FULL_SHM + KVRELAY) for role in ("prefill", "decode")
    ]
    front = cluster.frontend(disaggregate="always")

    for worker in workers:
        worker.wait_for_log("ready at")
        assert "cannot share its cores through /dev/shm" in worker.log
        assert "No space left" in worker.log
    assert front.complete(**ANY, prompt=prompt(100), max_tokens=3)["usage"]["total_tokens"] == 103
