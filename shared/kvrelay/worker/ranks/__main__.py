"""Where a rank other than 0 starts. Its arguments are rank 0's pid and three file descriptors."""

import ctypes
import os
import signal
import sys

from kvrelay.runtime.garbage import uncollected

_PR_SET_PDEATHSIG = 1


def main() -> None:
    parent, control, steps, store = map(int, sys.argv[1:])
    # The kernel ends this process with rank 0, even if it is stopped or stuck in a collective.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    # A signal to the whole cgroup means "drain", and rank 0 needs every rank for that.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    # Only now, as importing torch takes seconds.
    with uncollected():
        from kvrelay.worker.ranks.follower import Follower
        from kvrelay.worker.ranks.wire import Wire

    Follower(Wire(control), Wire(steps), store).run()


if __name__ == "__main__":
    main()
