"""What is stored about one run. docs/verdicts.md describes the format."""

import hashlib
import json
import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from itertools import chain
from numbers import Real
from typing import Any, Literal, Self, get_args

from actlab.errors import UsageError

FORMAT = 1

Point = tuple[float, float]
Phase = Literal["test", "tune", "equal_time"]
Status = Literal["finished", "diverged", "error"]


class NewerFormatError(UsageError):
    """A sound record that only a later release can read, as opposed to a file that is no record."""


class Curve(Sequence[Point]):
    """A curve read from a file. Packed, it takes a seventh of the memory and costs the collector nothing."""

    def __init__(self, points: Sequence[Sequence[float]]) -> None:
        self._numbers = array("d", list(chain.from_iterable(points)))
        if len(self._numbers) != 2 * len(points):
            raise ValueError("the curve must be a list of [step, value] pairs")

    def __len__(self) -> int:
        return len(self._numbers) // 2

    def __iter__(self) -> Iterator[Point]:
        return zip(self._numbers[::2], self._numbers[1::2], strict=True)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        return self._numbers[2 * index], self._numbers[2 * index + 1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))


@dataclass(frozen=True)
class Study:
    """What the command asked for. Each record carries it, so a folder needs no manifest."""

    arms: tuple[str, ...] = ()
    baseline: str | None = None
    """None means the first arm."""
    metric: str = "score"
    lower_is_better: bool = False
    margin: float | None = None
    """The largest difference that counts as equivalent."""
    title: str = ""
    notes: tuple[str, ...] = ()
    """Sentences shown prominently, such as that this is a scaled-down run."""
    pairs: tuple[tuple[str, str], ...] = ()
    """Further (arm, baseline) comparisons. They count in the correction."""
    published: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Arm -> {"score": 94.09, "seconds": "8.5-8.8"}, shown beside ours."""

    def __post_init__(self) -> None:
        # Lists are welcome, and come back from JSON; a study equals itself either way.
        object.__setattr__(self, "arms", tuple(self.arms))
        object.__setattr__(self, "notes", tuple(self.notes))
        object.__setattr__(self, "pairs", tuple((arm, baseline) for arm, baseline in self.pairs))
        if self.margin is not None:
            if not isinstance(self.margin, Real) or not 0 <= float(self.margin) < math.inf:
                raise UsageError(
                    f"The margin must be a number from 0 up, in the score's units, not {self.margin!r}."
                )
            object.__setattr__(self, "margin", float(self.margin))


@dataclass(frozen=True)
class Record:
    arm: str
    seed: int
    phase: Phase
    status: Status
    score: float | None
    seconds: float | None
    compile_seconds: float = 0.0
    reason: str | None = None
    """How a run diverged, or an error's traceback."""
    curve: Sequence[Point] = field(default_factory=list)
    """(step, value) pairs, all finite: the training loss, or what a user's function logged."""
    budget: float = 1.0
    """The multiple of its usual length that the run trained for."""
    tuned: dict[str, float] = field(default_factory=dict)
    """The options that tuning drew or chose."""
    setup: dict[str, Any] = field(default_factory=dict)
    """What decides the result and is shared by the arms: task, preset, data, precision."""
    config: dict[str, Any] = field(default_factory=dict)
    """What decides the result and belongs to the arm: the formula's fingerprint, the recipe."""
    path: str = ""
    hardware: str = ""
    command: str = ""
    created: str = ""
    """ISO 8601, in UTC."""
    study: Study = field(default_factory=Study)
    diagnosis: dict[str, Any] | None = None
    """From a replay of a diverged run: "text", "sites", "steps", and "scale" as scale[site][step]."""
    measures: dict[str, float] = field(default_factory=dict)
    """Shares from 0 to 1 that describe the trained network, such as "zeros" and "skippable"."""
    inputs: dict[str, str] = field(default_factory=dict)
    """For the user's own code: a digest of each file, variable and package that the run read."""
    observed: dict[str, Any] = field(default_factory=dict)
    """For the user's own code: signs that the activation ran, and that the seed took effect."""
    format: int = FORMAT

    @property
    def keyed_setup(self) -> dict[str, Any]:
        """The setup without its notes and the data's name: renaming a folder changes no result."""
        return {name: value for name, value in self.setup.items() if name not in ("data", "notes")}

    @property
    def key(self) -> str:
        """A hash of all that decides the result, and of nothing that a run finds out."""
        setup = self.keyed_setup
        decides = [self.arm, self.seed, self.phase, float(self.budget), self.tuned, setup, self.config]
        return hashlib.sha256(json.dumps(decides, sort_keys=True).encode()).hexdigest()[:20]

    def to_json(self) -> str:
        """Strict JSON, in ASCII. A non-finite number is stored as null, and left out of the curve."""
        curve = [point for point in self.curve if math.isfinite(point[0]) and math.isfinite(point[1])]
        values = strict({**vars(self), "study": vars(self.study), "curve": None}) | {"curve": curve}
        return json.dumps(values, allow_nan=False, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Raises NewerFormatError for a later release's record, and UsageError for what is no record."""
        try:
            values = json.loads(text)
            if (version := values["format"]) <= FORMAT:
                known = {name: value for name, value in values.items() if name in _RECORD_FIELDS}
                study = {name: value for name, value in values["study"].items() if name in _STUDY_FIELDS}
                known |= {"study": Study(**study), "curve": Curve(values.get("curve", ()))}
                return cls(**known)._checked()
        except KeyError as error:
            raise UsageError(f"Not an actlab record: it has no {error} field.") from None
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise UsageError(f"Not an actlab record: {error}.") from None
        raise NewerFormatError(
            f"This record has format {version}, and this actlab reads formats up to {FORMAT}. "
            "Upgrade actlab to open it."
        )

    def _checked(self) -> Self:
        if self.phase not in _PHASES or self.status not in _STATUSES:
            raise ValueError(f"unknown phase or status ({self.phase!r}, {self.status!r})")
        for name, kind in _KINDS.items():
            if not isinstance(value := getattr(self, name), kind):
                raise ValueError(f"its {name} cannot be {value!r}")
        return self


_RECORD_FIELDS = {item.name for item in fields(Record)}
_STUDY_FIELDS = {item.name for item in fields(Study)}
_KINDS: dict[str, Any] = {
    **dict.fromkeys(("arm", "path", "hardware", "command", "created"), str),
    **dict.fromkeys(("tuned", "setup", "config", "measures", "inputs", "observed"), dict),
    **dict.fromkeys(("score", "seconds", "compile_seconds"), float | int | None),
    "seed": int,
    "budget": float | int,
    "reason": str | None,
    "diagnosis": dict | None,
}
_PHASES, _STATUSES = get_args(Phase), get_args(Status)


def strict(value: Any) -> Any:
    """A copy that strict JSON holds: lists for tuples, and None for each non-finite number."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, dict):
        return {name: strict(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return value
