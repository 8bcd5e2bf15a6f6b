"""What the lab asks of a task, and what one run of a task is given and gives back."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol

from actlab.activations import Activation

Option = bool | int | float | str
Options = Mapping[str, Option]
"""An arm's options. A bare word such as `skip` is `True`."""

Split = Literal["validation", "test"]


@dataclass
class Trial:
    """What a run is told: its seed, device, split and length. It reports its curve and progress here."""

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
    execution_mode: str = ""
    """How it ran, such as "CUDA graph". Records store it as `path`."""
    reason: str | None = None
    """How it diverged, such as "non-finite loss at step 3"."""
    diagnosis: dict[str, Any] | None = None
    measures: dict[str, float] = field(default_factory=dict)
    """Shares from 0 to 1 that describe the trained network, such as its sparsity."""
    observed: dict[str, Any] = field(default_factory=dict)
    """Signs that the activation ran and that the seed took effect, which `lab.validity` checks."""
    inputs: dict[str, str] = field(default_factory=dict)
    """What else the score depends on, in the form of `lab.provenance.digests`."""


class Task(Protocol):
    """Data, a network and a way to train it. Subclass it, write `run`, and call `actlab.register_task`.

    The constructor is given those options of `compare` that it has parameters for, such as `data`, `preset`
    and `device`; and as `bf16`, whether the workers' hardware has that type. A task is pickled for workers.
    """

    metric: str = "score"
    lower_is_better: bool | None = None
    """None leaves it to the user's flag, or else to the metric's name."""
    margin: float | None = None
    """The default for the largest difference that counts as equivalent."""
    tracked: ClassVar[bool] = True
    """Whether the lab records the code and files that runs use. If not, `setup` must cover them."""
    has_original: ClassVar[bool] = False
    """Whether the model has activations of its own, so that `run` can be given `activations.ORIGINAL`."""

    @property
    def code(self) -> object:
        """The object from which the user's code and its values are reached."""
        return self

    @classmethod
    def listing(cls) -> dict[str, dict[str, str]]:
        """Sections for `actlab list`: title -> name -> description."""
        return {}

    @classmethod
    def check(cls, settings: Mapping[str, Any], options: list[Options]) -> None:
        """Raise UsageError for a mistake in the settings or in an arm's options, before data is loaded."""

    @classmethod
    def builds_activations(cls, settings: Mapping[str, Any]) -> bool:
        """False if an arm's name is only passed on, so that it need be no activation that actlab knows."""
        return True

    def keep_files_in(self, folder: Path) -> None:
        """Told the folder of results, where there is one, before any run."""

    def require(self, attribute: Literal["split", "budget"]) -> None:
        """Raise UsageError if runs cannot honour this attribute of their trial."""

    def setup(self) -> dict[str, Any]:
        """All that decides a result and that the arms share, as JSON values."""
        return {}

    def configure(self, activation: Activation, options: Options) -> dict[str, Any]:
        """The rest of what decides this arm's result, as JSON values. Raises UsageError for a bad option."""
        return {"formula": activation.fingerprint, "options": dict(options)}

    def briefing(self) -> list[str]:
        """What to tell the user once every arm is configured, before the first run."""
        return []

    def space(self, options: Options) -> dict[str, tuple[float, float]]:
        """The options that tuning draws for this arm by default, with their ranges."""
        return {}

    @abstractmethod
    def run(self, activation: Activation, options: Options, trial: Trial) -> Outcome:
        """Train from fresh weights, and score the network."""

    def save(self, folder: Path) -> None:
        """Write the network that the last run trained. Only `actlab train` needs it."""
        raise NotImplementedError
