"""The Redis that `kvrelay up` starts when it is given none."""

import os
import secrets
import shutil
import sys
from pathlib import Path

from kvrelay.cli.child import Child, ChildConfig
from kvrelay.runtime.http import free_port


def find_redis_server() -> str | None:
    """Look on PATH, and beside this program."""
    beside = [str(Path(program).parent) for program in (sys.argv[0], sys.executable)]
    path = os.pathsep.join([*os.get_exec_path(), *filter(os.path.isabs, beside)])
    return shutil.which("redis-server", path=path) or shutil.which("valkey-server", path=path)


def private_redis(program: str, child_config: ChildConfig) -> tuple[Child, str]:
    """A server on loopback that saves nothing, and its URL."""
    port, password = free_port(), secrets.token_hex(16)
    config = child_config.folder / "redis.conf"
    lines = [
        "bind 127.0.0.1",
        f"port {port}",
        f"requirepass {password}",
        'save ""',
        "hz 2",  # Its housekeeping, which is all that it does when idle.
        f'dir "{child_config.folder}"',
        "logfile redis.log",
    ]
    config.write_text("\n".join(lines))
    child = Child("redis", [program, str(config)], {}, child_config)
    return child, f"redis://:{password}@127.0.0.1:{port}/0"
