"""What the processes of a run tell actlab and each other: lines of JSON in one file."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn


class Events:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def add(self, kind: str, value: Any = None) -> None:
        with (self.folder / "events").open("ab", buffering=0) as file:
            file.write(json.dumps([kind, os.getpid(), value]).encode() + b"\n")

    def read(self, kind: str) -> list[Any]:
        lines = (self.folder / "events").read_bytes().split(b"\n")[:-1]
        return [value for found, _, value in map(json.loads, lines) if found == kind]

    def fail(self, message: str) -> NoReturn:
        """End the script, and the comparison too, even if the script catches this."""
        self.add("fatal", message)
        raise SystemExit(f"actlab: {message}")

    @contextmanager
    def delay(self) -> Iterator[None]:
        """The block's time is actlab's, and no part of the run's."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.add("delay", time.perf_counter() - start)
