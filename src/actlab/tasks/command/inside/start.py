"""Sets up one Python process of a run, before its script starts."""

import pickle
from importlib import import_module
from pathlib import Path
from typing import Any

from actlab.common.imports import after_import
from actlab.tasks.command.inside.events import Events
from actlab.tasks.command.inside.files import WriteGuard
from actlab.tasks.command.inside.seeds import SeedControl


def start(folder: Path, job: dict[str, Any]) -> None:
    events = Events(folder)
    SeedControl(events, job["seed"]).install(job["replace_seeds"])
    WriteGuard(events, job["started"], job["score_file"]).install()
    hooks = "actlab.tasks.command.inside.hooks"
    after_import("torch", lambda _: import_module(hooks).ModelHooks(events, job["swap"]).install())
    pickle.loads((folder / "calls.pickle").read_bytes())  # This begins the tracking of inputs.
    events.add("started")
