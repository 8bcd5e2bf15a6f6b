"""What a swap reports."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from actlab.common.wording import plural
from actlab.errors import UsageError


class ResizeError(UsageError):
    """A concat activation does not fit. `sites` names every place where it does not, ready for `exclude=`."""

    def __init__(self, message: str, sites: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.sites = list(sites)


class SwapWarning(UserWarning):
    """The swap was made, but the model needs something more of you."""


@dataclass(frozen=True)
class Swapped:
    name: str
    was: str
    calls: int = 1
    """How often one forward pass calls this site."""
    resized: tuple[str, ...] = ()
    """The layers whose width changed for this site."""

    @property
    def detail(self) -> str:
        times = "twice" if self.calls == 2 else f"{self.calls} times"
        called = f", called {times}" if self.calls > 1 else ""
        return f"was {self.was}{called}" + (f"; resized {', '.join(self.resized)}" if self.resized else "")


@dataclass(frozen=True)
class Skipped:
    name: str
    what: str
    reason: str

    @property
    def detail(self) -> str:
        return f"{self.what}: {self.reason}"


@dataclass
class SwapResult:
    """What changed, what did not, and why. Print it, or read its lists."""

    activation: str
    swapped: list[Swapped]
    skipped: list[Skipped]
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        lines = [f"Swapped {plural(len(self.swapped), 'site')} to {self.activation}:", *rows(self.swapped)]
        lines += ["Not swapped:", *rows(self.skipped)] if self.skipped else []
        lines += [f"Warning: {text}" for text in self.warnings] + [f"Note: {text}" for text in self.notes]
        return "\n".join(lines)


def rows(entries: list[Swapped] | list[Skipped]) -> list[str]:
    """One line an entry. More than four that differ only in their indices share a line."""
    exact = [(entry.name, entry.detail) for entry in entries]
    general = [tuple(re.sub(r"(?<=\.)\d+(?=\.)", "*", text) for text in row) for row in exact]
    sizes = Counter(general)
    table = dict.fromkeys(
        (f"{key[0]} ({sizes[key]} sites)", key[1]) if sizes[key] > 4 else row
        for row, key in zip(exact, general, strict=True)
    )
    width = max((len(name) for name, _ in table), default=0)
    return [f"  {name:<{width}}  {detail}" for name, detail in table]
