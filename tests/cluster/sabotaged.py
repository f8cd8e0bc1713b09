"""The kvrelay command with two planted bugs, each set off by a prompt's first token."""

import os
import signal
import threading

FATAL_TOKEN, STICKY_TOKEN = 0, 1


def main():
    from kvrelay.cli.main import main
    from kvrelay.runner.runner import Runner

    launch = Runner.launch

    def sabotaged(self, step):
        firsts = {chunk.tokens[0] for chunk in step.chunks if chunk.start == 0}
        if FATAL_TOKEN in firsts:
            os.kill(os.getpid(), signal.SIGKILL)
        if STICKY_TOKEN in firsts:
            threading.Event().wait()
        return launch(self, step)

    Runner.launch = sabotaged
    main()


if __name__ == "__main__":
    main()
