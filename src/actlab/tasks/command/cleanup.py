"""A process that outlives a run, however actlab ends, and clears up after it.

When its stdin closes, it kills the run's processes, puts back the user's files that the run replaced, and
removes the run's temporary folder.
"""

import json
import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil


def kill_processes(folder: str, group: int | None, since: float) -> None:
    """Launchers such as torchrun start new process groups, whose environment still names the run."""
    if group and hasattr(os, "killpg"):
        with suppress(OSError):
            os.killpg(group, signal.SIGKILL)
    deadline, found = time.monotonic() + 10, True
    while found and time.monotonic() < deadline:
        found = False
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if process.create_time() >= since and process.environ().get("ACTLAB_RUN") == folder:
                    process.kill()
                    found = True
        time.sleep(0.02 * found)


def restore_files(events: Path) -> None:
    for line in reversed(events.read_bytes().split(b"\n")[:-1] if events.exists() else []):
        kind, _, value = json.loads(line)
        if kind == "set aside" and os.path.lexists(value[1]):
            path, kept = map(Path, value)
            with suppress(OSError):  # The file then stays under its hidden name.
                if path.is_dir():
                    shutil.rmtree(path)
                kept.replace(path)


def main(folder: str) -> None:
    since = psutil.Process().create_time() - 1
    if hasattr(os, "fork") and os.fork():  # Ray kills the children of a worker that it stops.
        os._exit(0)
    Path(folder, "cleaner").write_text(str(os.getpid()))
    group = sys.stdin.read().strip()
    kill_processes(folder, int(group) if group else None, since)
    restore_files(Path(folder, "events"))
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
