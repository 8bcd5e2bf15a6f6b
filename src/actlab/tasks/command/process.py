"""Starting one run's command with actlab inside it, and leaving nothing behind."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

from actlab.errors import FatalRunError

_LENT = ("actlab", "cloudpickle", "filelock", "platformdirs")
"""Packages in pure Python that a script's environment may lack."""


class CommandProcess:
    """`folder` holds what the run's Python processes are told, and the events that they report."""

    def __init__(self, folder: Path, cleaner: IO[bytes]) -> None:
        self.folder, self._cleaner = folder, cleaner
        self.process: subprocess.Popen[bytes] | None = None
        self.events: dict[str, list[Any]] = defaultdict(list)
        self.seconds = self.compile_seconds = 0.0

    def run(
        self,
        words: list[str],
        variables: dict[str, str],
        cwd: Path,
        log: IO[bytes],
        job: dict[str, Any],
        tick: Callable[[], None],
    ) -> int:
        """Run the command to its end, calling `tick` each second. Returns its exit code."""
        site = self.folder / "site"
        site.mkdir()
        shutil.copyfile(Path(__file__).with_name("startup.py"), site / "sitecustomize.py")
        packages = {name: str(Path(find_spec(name).origin).parents[1]) for name in _LENT}  # type: ignore[arg-type, union-attr]
        (self.folder / "job.json").write_text(json.dumps(job | {"packages": packages}))
        (self.folder / "events").touch()
        environment = os.environ | variables | {"ACTLAB_RUN": str(self.folder), "PWD": str(cwd)}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), environment.get("PYTHONPATH")]))
        environment["PYTHONUNBUFFERED"] = "1"  # So that stdout and stderr stay in order.
        start = time.perf_counter()
        try:
            self.process = process = subprocess.Popen(
                words,
                cwd=cwd,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        except OSError as error:
            raise FatalRunError(
                f"Cannot run {words[0]!r}: {error.strerror}. --run starts with a program, "
                'as in "python train.py".'
            ) from None
        self._cleaner.write(f"{process.pid}\n".encode())
        while process.poll() is None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
            tick()
        self._read_events(time.perf_counter() - start)
        return process.returncode

    def _read_events(self, wall: float) -> None:
        spent: dict[str, dict[int, float]] = {"compiling": defaultdict(float), "delay": defaultdict(float)}
        for kind, pid, value in map(json.loads, (self.folder / "events").read_bytes().split(b"\n")[:-1]):
            self.events[kind].append(value)
            if kind in spent:
                spent[kind][pid] += value
        # The processes of one run, such as those of DDP, spend these at the same time.
        self.compile_seconds, delay = (max(each.values(), default=0.0) for each in spent.values())
        self.seconds = max(wall - self.compile_seconds - delay, 0.0)


@contextmanager
def command_process() -> Iterator[CommandProcess]:
    folder = Path(tempfile.mkdtemp(prefix="actlab-run-")).resolve()
    command = [sys.executable, "-P", str(Path(__file__).with_name("cleanup.py")), str(folder)]
    pipe = subprocess.PIPE
    cleaner = subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0, start_new_session=True)
    assert cleaner.stdin
    running = CommandProcess(folder, cleaner.stdin)
    try:
        yield running
    finally:
        cleaner.communicate()
        if running.process:
            running.process.kill()
            running.process.wait()
