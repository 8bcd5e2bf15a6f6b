"""A user's training script as a task."""

import math
import os
import pickle
import shlex
import shutil
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import IO, Any

from actlab.activations import ORIGINAL, Activation
from actlab.common.user_code import spawned_process_calls
from actlab.common.wording import last_line, slug
from actlab.errors import FatalRunError, UsageError
from actlab.tasks.base import Options, Outcome, Task, Trial
from actlab.tasks.command import scores, template
from actlab.tasks.command.process import CommandProcess, command_process
from actlab.tasks.command.workspace import Workspace

SWAP_OPTIONS = ("alternate", "include", "exclude")
_MOST_POINTS = 1000
_NEEDS = {
    "split": "Tuning needs {split} in the command, and a script that scores on held-out training data when "
    'that is "validation".',
    "budget": "Equal time needs the length of training in the command, as in --steps {budget*2000}.",
}


class CommandTask(Task):
    """Your own training script, named with --run."""

    has_original = True

    def __init__(self, run: str | Sequence[str], metric: str = "score", score_file: str | Path = "") -> None:
        self.words, self.metric, self.score_file = template.split_command(run), metric, str(score_file)
        self.placeholders = template.placeholders(self.words)
        self.cwd, self.started = Path.cwd(), time.time_ns()
        self.results: Path | None = None
        self._has_scored = False

    @classmethod
    def builds_activations(cls, settings: Mapping[str, Any]) -> bool:
        return "run" not in settings or "arm" not in template.placeholders(
            template.split_command(settings["run"])
        )

    @classmethod
    def check(cls, settings: Mapping[str, Any], options: list[Options]) -> None:
        words, given = template.split_command(settings["run"]), {name for each in options for name in each}
        names = template.placeholders(words)
        for name in sorted(given):
            if name in template.BUILT_IN:
                raise UsageError(f"actlab fills in {{{name}}} itself. Give the option another name.")
            if name not in names and ("arm" in names or name not in SWAP_OPTIONS):
                raise UsageError(f"The option {name!r} has no place in the command. Add {{{name}}} to it.")

    @property
    def code(self) -> object:
        """The words, and the values of those like `--config=a.yaml`: the files that they name are inputs."""
        return [part for word in self.words for part in (word, word.partition("=")[2])]

    def keep_files_in(self, folder: Path) -> None:
        self.results = folder.resolve()

    def setup(self) -> dict[str, Any]:
        program = shutil.which(template.split_variables(self.words)[1][0])
        setup = {"run": shlex.join(self.words), "program": program, "metric": self.metric}
        return setup | {"score_file": self.score_file}

    def require(self, attribute: str) -> None:
        if attribute not in self.placeholders:
            raise UsageError(_NEEDS[attribute])

    def configure(self, activation: Activation, options: Options) -> dict[str, Any]:
        template.check_filled([*self.words, self.score_file], options)
        self._filled(activation, options, Trial(0, "cpu"))
        return super().configure(activation, options)

    def _filled(self, activation: Activation, options: Options, trial: Trial) -> list[str]:
        """The command's words, and then the score file."""
        values = {"seed": trial.seed, "arm": activation.name, "split": trial.split, "budget": trial.budget}
        return template.fill([*self.words, self.score_file], {**options, **values})

    def run(self, activation: Activation, options: Options, trial: Trial) -> Outcome:
        *filled, score_file = self._filled(activation, options, trial)
        variables, words = template.split_variables(filled)
        swaps = activation is not ORIGINAL and "arm" not in self.placeholders
        with command_process() as process:
            workspace = Workspace(process.folder / "root", self.cwd, self.results)
            (process.folder / "calls.pickle").write_bytes(spawned_process_calls(str(workspace.root)))
            if swaps:
                (process.folder / "activation.pickle").write_bytes(pickle.dumps(activation))
            where = {key: options[key] for key in SWAP_OPTIONS if key in options.keys() - self.placeholders}
            file = workspace.cwd / Path(score_file).expanduser() if score_file else None
            job = {
                "seed": trial.seed,
                "replace_seeds": "seed" not in self.placeholders,
                "swap": where if swaps else None,
                "started": self.started,
                "score_file": str(file or ""),
            }
            before = _changed(file)
            name = _run_name(activation, options, trial)
            with _new_log((self.results or process.folder) / "logs", name) as log:
                log.write(f"# Written by actlab: {shlex.join(filled)!r}\n".encode())
                variables = _visible_devices(trial.device) | variables
                code = process.run(words, variables, workspace.cwd, log, job, lambda: trial.progress(0.0))
            output = _Output(Path(log.name), workspace.root, kept=self.results is not None)
            notes = _notes(process)
            try:
                values = self._values(process, code, output, file, _changed(file) != before)
                if swaps and not (process.events["swapped"] and process.events["activation used"]):
                    raise FatalRunError(
                        f"Nothing in the script was changed to {activation.name}. {_why(process)}"
                    )
                if process.events["optimiser"] and not process.events["learning"]:
                    raise FatalRunError(
                        "The script made an optimiser, but trained for no step. If it resumes from a "
                        f"checkpoint, move that away or turn resuming off. {output.shown()}"
                    )
            finally:
                output.append(notes)
                if self.results:
                    workspace.move_output(output.path.with_suffix(""))
        self._has_scored = True
        for index in reversed(range(len(values) - 1, -1, -math.ceil(len(values) / _MOST_POINTS))):
            trial.log(index, values[index])
        observed = {
            "activation": "ran" if swaps else "original" if activation.name == "original" else "named"
        }
        observed |= next(iter(process.events["optimiser"]), {})
        finite = math.isfinite(values[-1])
        return Outcome(
            values[-1] if finite else None,
            process.seconds,
            process.compile_seconds,
            reason=None if finite else f"the score was {values[-1]}",
            observed=observed | {"notes": notes, "log": f"logs/{output.path.name}"},  # type: ignore[dict-item]
            inputs={} if process.events["started"] else {"program:a program that is not Python": "unknown"},
        )

    def _values(
        self, process: CommandProcess, code: int, output: "_Output", file: Path | None, is_written: bool
    ) -> list[float]:
        """The metric's values, of which the last is the score."""
        for message in process.events["fatal"]:
            raise FatalRunError(message)
        problem, values = "", []
        try:
            if file is None:
                values = scores.printed_values(output.lines(), self.metric)
                hint = scores.suggest(self.metric, scores.printed_names(output.tail(200)))
                problem = f"The script printed no number after {self.metric!r}.{hint}"
            elif is_written:
                values = scores.stored_values(file, self.metric)
            else:
                problem = f"The script did not write {self.score_file!r}. Check --score-file."
        except UsageError as error:
            problem = str(error)
        if code and not (values and not math.isfinite(values[-1])):  # Many scripts raise on a NaN.
            # Until a run has shown that the command works, the fault is likely to be every run's.
            kind = ChildProcessError if values or self._has_scored else FatalRunError
            raise kind(f"The script ended with exit code {code}. {output.shown()}")
        if not values:
            raise FatalRunError(f"{problem} {output.shown()}")
        return values


class _Output:
    """What a run printed, in its log."""

    def __init__(self, path: Path, root: Path, kept: bool) -> None:
        self.path, self._root, self._kept = path, root, kept

    def lines(self) -> Iterator[str]:
        """A carriage return, with which a progress bar is redrawn, ends a line too."""
        with self.path.open(encoding="utf-8", errors="replace") as file:
            next(file)
            yield from file

    def tail(self, count: int) -> list[str]:
        lines = deque(filter(str.strip, self.lines()), count)
        return [scores.plain(line).rstrip().replace(str(self._root), "")[-500:] for line in lines]

    def shown(self) -> str:
        lines, where = self.tail(12), f" ({self.path})" * self._kept
        return "\n  ".join([f"Its output{where} ends:", *lines]) if lines else "It printed nothing."

    def append(self, notes: list[str]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.writelines(f"# actlab: {line}\n" for note in notes for line in note.splitlines())


def _run_name(activation: Activation, options: Options, trial: Trial) -> str:
    parts = [slug(activation.name), *(slug(f"{key} {value}") for key, value in options.items())]
    parts += ["validation"] * (trial.split != "test") + [slug(f"budget {trial.budget}")] * (trial.budget != 1)
    return f"{'-'.join(parts)[:150]}-seed-{trial.seed}"


def _new_log(folder: Path, name: str) -> IO[bytes]:
    folder.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        with suppress(FileExistsError):
            return (folder / f"{name}{f'-{number}' * (number > 1)}.log").open("xb", buffering=0)
    raise AssertionError


def _changed(file: Path | None) -> int | None:
    return file.stat().st_mtime_ns if file and file.is_file() else None


def _visible_devices(device: str) -> dict[str, str]:
    """Makes the trial's device the one that a script takes by default."""
    kind, _, index = device.partition(":")
    names = [name for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES") if os.environ.get(name)]
    if kind == "cpu":
        return dict.fromkeys([*names, "CUDA_VISIBLE_DEVICES"], "")
    if not int(index or 0):
        return {}
    return (
        {names[0]: os.environ[names[0]].split(",")[int(index)]} if names else {"CUDA_VISIBLE_DEVICES": index}
    )


def _notes(process: CommandProcess) -> list[str]:
    """What actlab did inside the script, for the user."""
    return list(dict.fromkeys([*process.events["swapped"], *process.events["note"]]))


def _why(process: CommandProcess) -> str:
    events = process.events
    if events["swapped"]:
        reason = "\n".join(["It calls none of the sites that were swapped.", *_notes(process)])
    elif events["not swapped"]:
        reason = "\n".join(dict.fromkeys(events["not swapped"]))
    elif events["not started"]:
        reason = f"actlab cannot start in its Python: {last_line(events['not started'][0])}"
    elif not events["started"]:
        reason = "No Python of the command read actlab's PYTHONPATH: -I, -E, a container or a reset hides it."
    else:
        reason = "It trained no torch.nn.Module."
    return f"{reason}\nIf the script can choose its own activation, pass it {{arm}} in the command."
