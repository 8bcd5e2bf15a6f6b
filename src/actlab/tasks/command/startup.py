"""Copied to a folder on PYTHONPATH as `sitecustomize.py`, so that each Python of a run starts with it.

That Python may be old, or of an environment without actlab, which is then loaded from where this one is.
"""

import json
import os
import sys
import traceback
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path


class _Finder:
    """Finds some packages, and no others, in actlab's environment."""

    def __init__(self, folders: dict) -> None:
        self.folders = folders

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        return PathFinder.find_spec(name, [self.folders[name]]) if name in self.folders else None


def _start(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_bytes())
    try:
        if sys.version_info < (3, 12):  # noqa: UP036
            raise RuntimeError(f"{sys.executable} is Python {sys.version.split()[0]}, and it needs 3.12.")
        sys.meta_path.insert(0, _Finder({"actlab": job["packages"].pop("actlab")}))  # type: ignore[arg-type]
        sys.meta_path.append(_Finder(job["packages"]))  # type: ignore[arg-type]
        import_module("actlab.tasks.command.inside.start").start(folder, job)
    except Exception:
        with (folder / "events").open("a") as events:
            events.write(json.dumps(["not started", os.getpid(), traceback.format_exc()]) + "\n")


def _run_the_environments_own() -> None:
    ours = sys.modules.pop("sitecustomize")
    try:
        import_module("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    _here = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if entry != str(_here)]
    _start(_here.parent)
    _run_the_environments_own()
