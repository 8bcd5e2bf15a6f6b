"""Every option of the lab's commands, declared once for Python and for the command line."""
# ruff: noqa: RUF009

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from numbers import Real
from pathlib import Path
from typing import Any

from actlab.errors import UsageError

Space = Mapping[str, tuple[float, float]]
"""Option -> (low, high): the ranges that tuning draws from."""


def _parse_rows(text: str) -> list[int]:
    try:
        return [int(row) for row in text.split(",")]
    except ValueError:
        raise UsageError(
            f"--rows takes row numbers with commas between, such as 1,5, not {text!r}."
        ) from None


def _parse_space(texts: list[str]) -> Space:
    space = {}
    for text in ",".join(texts).split(","):
        name, _, bounds = (part.strip() for part in text.partition("="))
        try:
            low, high = (int(x) if x.strip().lstrip("-").isdigit() else float(x) for x in bounds.split(":"))
        except ValueError:
            raise UsageError(f"--space takes NAME=LOW:HIGH, such as lr=1e-4:1e-2, not {text!r}.") from None
        space[name] = (low, high)
    return space


def _parse_seconds(budget: object) -> float:
    """From a number of seconds, or text such as "90s", "30m" or "1h 30min"."""
    seconds = math.nan
    if isinstance(budget, str):
        text = re.sub(r"\s", "", budget.lower())
        part = r"(\d+(?:\.\d*)?)(h(?:r|ours?)?|m(?:in|inutes?)?|s(?:ec|econds?)?)"
        text += "s" * text.replace(".", "").isdigit()
        if re.fullmatch(f"(?:{part})+", text):
            units = {"h": 3600, "m": 60, "s": 1}
            seconds = sum(float(count) * units[unit[0]] for count, unit in re.findall(part, text))
    elif isinstance(budget, Real) and not isinstance(budget, bool):
        seconds = float(budget)
    if not 0 <= seconds < math.inf:
        raise UsageError(f"The budget is a time, such as 90s, 30m or 2h, or seconds, not {budget!r}.")
    return seconds


def _option(commands: str, form: str, help: str, default: Any = None, kind: Any = str, **more: Any) -> Any:
    """An option of these commands.

    `form` is its metavar, or for a switch its flags, and `kind` its type on the command line. `parse` turns
    that into the Python value. One that is `for_task` goes to the task's constructor.
    """
    kind = bool if form.startswith("--") else kind
    return field(
        default=default,
        metadata={"commands": commands.split(), "form": form, "help": help, "kind": kind} | more,
    )


_SWEEPS, _ALL = "compare reproduce", "compare reproduce train"


@dataclass(frozen=True, kw_only=True)
class Settings:
    quick: bool = _option("reproduce", "--quick", "A small offline version, on the digits.", False)
    rows: Iterable[int] | None = _option(
        "reproduce", "N,...", "Run only these of rows 1 to 7.", parse=_parse_rows
    )
    task: str | None = _option(_ALL, "NAME", "vision (the default), text, or file.py:Class.")
    model: str | Path | Callable[..., Any] | None = _option(
        "compare train",
        "NAME",
        "timm/NAME, a Hugging Face language model, or file.py:function.",
        for_task=True,
    )
    data: str | Path | None = _option(
        _ALL, "NAME_OR_PATH", "A set from `actlab list`, or your own images or text.", for_task=True
    )
    preset: str | None = _option(
        _ALL, "NAME", "The network and its recipe: see `actlab list`.", for_task=True
    )
    image_size: int | None = _option(
        _ALL, "PIXELS", "The side that images are scaled to.", kind=int, for_task=True
    )
    flip: bool | None = _option(_ALL, "--flip/--no-flip", "Whether to train on mirror images.", for_task=True)
    run: str | Sequence[str] | None = _option(
        "compare", "COMMAND", 'Your own script, such as "python train.py --seed {seed}".', for_task=True
    )
    score_file: str | Path | None = _option(
        "compare", "FILE", "A JSON or CSV file that --run writes its score to.", for_task=True
    )
    train: Callable[..., Any] | str | None = _option(
        "compare", "FILE.py:FUNCTION", "Your own train(make_activation, seed, ...) -> score.", for_task=True
    )
    metric: str | None = _option(
        "compare", "NAME", "The name of your own score, as it is printed or returned.", for_task=True
    )
    lower_is_better: bool | None = _option(
        "compare report judge", "--lower-is-better/--higher-is-better", "Default: as the metric's name says."
    )
    tag: str | None = _option(_SWEEPS, "TEXT", "Runs are reused only under the same tag.")
    seed: int = _option("train", "N", "The run's seed.", 0, int)
    seeds: int | Iterable[int] | None = _option(
        _SWEEPS, "N", "Runs of each arm. Default: 10 on a GPU, else 3; compare adds more.", kind=int
    )
    budget: str | float | None = _option(
        "compare", "TIME", "Without --seeds, how long to add seeds for, such as 90s or 2h. Default: 10m."
    )
    first_seed: int = _option(_SWEEPS, "N", "Where seeds start, to split them between machines.", 0, int)
    baseline: str | None = _option(
        f"{_SWEEPS} report judge", "ARM", "What the others are judged against. Default: the first."
    )
    margin: float | None = _option(
        f"{_SWEEPS} report judge", "X", "The largest difference that is equivalent.", kind=float
    )
    tune: int = _option("compare", "N", "Try N settings for each arm on a validation split first.", 0, int)
    space: Space | None = _option(
        "compare", "NAME=LOW:HIGH", "The ranges that tuning draws from.", kind=list[str], parse=_parse_space
    )
    equal_time: bool = _option(_SWEEPS, "--equal-time", "Also give each arm the baseline's time.", False)
    device: str | None = _option(_ALL, "NAME", "cpu, mps, cuda or cuda:N. Default: the local GPUs.")
    workers: int | None = _option(
        _SWEEPS, "N", "Runs at once on a machine. Default: one a GPU, or a core (built-in tasks).", kind=int
    )
    ray: str | None = _option(_SWEEPS, "ADDRESS", "Run on a Ray cluster: HOST:PORT of its head, or auto.")
    out: str | Path | None = _option(_ALL, "DIR", "Where runs are stored and reused.", kind=Path)
    overwrite: bool = _option("train", "--overwrite", "Replace weights that are already there.", False)
    progress: bool = _option(_ALL, "--progress/--no-progress", "Whether to write progress to stderr.", True)

    command_line: str | None = None
    """Set by the command line, which stores runs under runs/ even without `out`."""

    def __post_init__(self) -> None:
        if self.margin is not None and not 0 <= self.margin < float("inf"):
            raise UsageError(f"The margin is a difference in score, zero or more, not {self.margin}.")
        if self.workers is not None and self.workers < 1:
            raise UsageError(f"The number of workers must be at least 1, not {self.workers}.")
        if not isinstance(self.tune, int) or isinstance(self.tune, bool) or self.tune < 0:
            raise UsageError(
                f"`tune` is the number of settings to try for each arm, such as 8, not {self.tune}."
            )
        if self.budget is not None:
            _parse_seconds(self.budget)
            if self.seeds is not None:
                raise UsageError("--seeds runs exactly that many, whatever the budget. Give one of the two.")
        if self.space and not self.tune:
            raise UsageError("A search space does nothing without tuning. Add --tune 8, or tune=8.")
        if self.folder and self.folder.is_file():
            raise UsageError(f"{str(self.out)!r} is a file. Results go to a folder.")

    @property
    def folder(self) -> Path | None:
        return None if self.out is None else Path(self.out).expanduser()

    @property
    def budget_seconds(self) -> float:
        return 600.0 if self.budget is None else _parse_seconds(self.budget)

    def for_task(self) -> dict[str, Any]:
        """The options that were given for the task's constructor."""
        names = (each.name for each in fields(self) if each.metadata.get("for_task"))
        return {name: value for name in names if (value := getattr(self, name)) is not None}


def options_of(command: str) -> list[Field[Any]]:
    return [each for each in fields(Settings) if command in each.metadata.get("commands", ())]
