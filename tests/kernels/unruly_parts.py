"""Parts for `make gpu-check` that go wrong in each way that a GPU can make one."""

import os
import signal
import subprocess
import sys
import threading


def crashes(rig):
    yield "first", lambda: rig.figures.update({"over the peer": 1.25})
    yield "second", lambda: os.kill(os.getpid(), signal.SIGKILL)


def leaks(rig):
    def fail():
        print(f"connecting to redis://me:hunter22@10.1.2.3:6379 from {os.path.expanduser('~')}/x")
        raise ValueError(f"refused {os.environ['SOME_TOKEN']}")

    yield "settings", lambda: os.environ.get("KVRELAY_REDIS_URL", "none")
    yield "loud", fail
    sys.modules["kvrelay.bench"] = None
    yield "unbuilt", lambda: __import__("kvrelay.bench")
    yield "lacking", lambda: __import__("no_such_package")


def hangs(rig):
    yield (
        "child",
        lambda: str(subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"]).pid),
    )
    yield "forever", threading.Event().wait
