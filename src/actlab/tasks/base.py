"""What the lab asks of a task, and what one run of a task is given and gives back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from actlab.activations import Activation

Option = bool | int | float | str
Options = Mapping[str, Option]
"""An arm's options. A bare word such as `skip` is `True`."""

Split = Literal["validation", "test"]


@dataclass
class Trial:
    """One run's circumstances, and where its curve goes."""

    seed: int
    device: str
    split: Split = "test"
    budget: float = 1.0
    """The multiple of its usual length to train for."""
    diagnose: bool = False
    """Whether to replay the run, should it diverge, to find out why."""
    curve: list[tuple[float, float]] = field(default_factory=list)
    progress: Callable[[float], None] = lambda done: None
    """Told the share of this run that is done, from 0 to 1."""

    def log(self, step: float, value: float) -> None:
        self.curve.append((float(step), float(value)))


@dataclass(frozen=True)
class Outcome:
    score: float | None
    """None for a run that diverged."""
    seconds: float
    compile_seconds: float = 0.0
    """Compilation and graph capture, which `seconds` leaves out."""
    path: str = ""
    """How it ran, in a few words, such as "CUDA graph"."""
    reason: str | None = None
    """How it diverged, such as "non-finite loss at step 3"."""
    diagnosis: dict[str, Any] | None = None
    measures: dict[str, float] = field(default_factory=dict)
    """Shares from 0 to 1 that describe the trained network, such as its sparsity."""


class Task(Protocol):
    """Data, a network and a way to train it. A task can be pickled, to travel to a worker."""

    metric: str
    lower_is_better: bool
    margin: float | None
    """The default for the largest difference that counts as equivalent."""

    def setup(self) -> dict[str, Any]:
        """All that decides a result and that the arms share, as JSON values."""

    def configure(self, activation: Activation, options: Options) -> dict[str, Any]:
        """The rest of what decides this arm's result, as JSON values. Raises UsageError for a bad option."""

    def space(self, options: Options) -> dict[str, tuple[float, float]]:
        """The options that tuning draws for this arm, with their ranges."""

    def run(self, activation: Activation, options: Options, trial: Trial) -> Outcome: ...
