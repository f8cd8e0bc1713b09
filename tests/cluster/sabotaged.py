"""The kvrelay command with three planted bugs, each set off by a prompt's first token."""

import os
import signal
import threading

FATAL_TOKEN, STICKY_TOKEN, HUNGRY_TOKEN = 0, 1, 2


def main():
    from kvrelay.cli.main import main
    from kvrelay.runner.runner import Runner

    launch, launch_batch = Runner.launch, Runner._launch

    def sabotaged(self, step):
        firsts = {chunk.tokens[0] for chunk in step.chunks if chunk.start == 0}
        if FATAL_TOKEN in firsts:
            os.kill(os.getpid(), signal.SIGKILL)
        if STICKY_TOKEN in firsts:
            threading.Event().wait()
        return launch(self, step)

    def short_of_memory(self, batch, cache):
        if any(chunk.start == 0 and HUNGRY_TOKEN in chunk.tokens[:1] for chunk in batch.chunks):
            raise MemoryError
        return launch_batch(self, batch, cache)

    Runner.launch, Runner._launch = sabotaged, short_of_memory
    main()


if __name__ == "__main__":
    main()
