"""A local worker process: run specs come in on stdin, progress and replies go out on stdout."""

import os
import pickle
import signal
import sys
import threading
from queue import SimpleQueue
from typing import Any


def main() -> None:
    # The pipes move to private descriptors, so that what a run prints goes to stderr.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears Ctrl-C too, and ends this process
    inbox: SimpleQueue[Any] = SimpleQueue()

    def listen() -> None:
        try:
            while True:
                inbox.put(pickle.load(requests))
        finally:
            os._exit(1)  # the parent is gone: do not hold a GPU for a result that no one will read

    def reply(value: object) -> None:
        replies.write(pickle.dumps(value))
        replies.flush()

    sys.path[:], device, packed = pickle.load(requests)
    from actlab.lab.workers.runner import Runner

    runner = Runner.unpack(packed)
    del packed
    threading.Thread(target=listen, daemon=True).start()
    reply(None)
    while True:
        reply(runner.run(inbox.get(), device, lambda done: reply(float(done))))


if __name__ == "__main__":
    main()
