"""What is stored about one run."""

from dataclasses import dataclass, field
from typing import Any, Literal

FORMAT = 1


@dataclass(frozen=True)
class Record:
    arm: str
    seed: int
    phase: Literal["test", "tune", "equal_time"]
    status: Literal["finished", "diverged", "error"]
    score: float | None
    seconds: float | None
    compile_seconds: float = 0.0
    reason: str | None = None
    """How a run diverged, or an error's traceback."""
    curve: list[tuple[float, float]] = field(default_factory=list)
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
    format: int = FORMAT
