"""The result that users get: an analysis that prints and exports itself."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from actlab.common.files import write_text
from actlab.results.record import Record, Study
from actlab.results.render import json_export, render
from actlab.results.statistics.analysis import Analysis, analyse

if TYPE_CHECKING:
    from rich.console import RenderableType


class Result(Analysis):
    """A table of arms and the verdicts on them. It prints, renders in a notebook, and exports."""

    def render(self, format: str) -> str:
        """The result as text, in one of `actlab.results.FORMATS`."""
        return render(self, format)

    def to_dict(self) -> dict[str, Any]:
        """The result as strict JSON values. docs/verdicts.md lists the fields."""
        return json_export.as_dict(self)

    def to_csv(self, path: str | PathLike[str]) -> Path:
        """Write one row a run."""
        return write_text(Path(path), self.render("csv"))

    def to_html(self, path: str | PathLike[str]) -> Path:
        """Write the report: one page that needs no other file, no script and no network."""
        return write_text(Path(path), self.render("html"))

    def to_markdown(self) -> str:
        """The answer, the tables and their notes, in GitHub's Markdown."""
        return self.render("markdown")

    def to_latex(self) -> str:
        """The tables as LaTeX floats that need no package. The first has the answer as its caption."""
        return self.render("latex")

    def _repr_html_(self) -> str:
        from actlab.results.render.page import fragment

        return fragment(self)

    def __rich__(self) -> "RenderableType":
        from actlab.results.render.terminal import renderable

        return renderable(self)

    def __repr__(self) -> str:
        return self.render("text")


def summarise(records: Iterable[Record], study: Study, *, paired: bool = True) -> Result:
    """The result of `study`, given the records that are current for it. Runs are paired by seed."""
    return Result(**vars(analyse(records, study, paired)))
