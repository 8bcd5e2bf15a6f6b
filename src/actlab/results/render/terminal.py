"""A result in the terminal."""

import io
import re
from collections.abc import Sequence

from rich.box import Box
from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from actlab.results.render import sentences, tables
from actlab.results.render.answer import answer
from actlab.results.statistics.analysis import Analysis

_COLOURS = {"better": "bold green", "worse": "bold red", "equivalent": "bold blue", "inconclusive": "yellow"}
# One rule under the header, in ASCII, so that `print(result)` works in any encoding that has ±.
_RULE = Box("    \n    \n -  \n    \n    \n    \n    \n    \n", ascii=True)
_NAME_WIDTH = 36


def renderable(result: Analysis) -> Group:
    head = [_text(result.study.title, "bold"), _text(sentences.context(result.setup))]
    head += [_text(note) for note in result.setup.get("notes", ())]
    head += [_text(note, "bold yellow") for note in result.study.notes]
    findings: list[RenderableType] = []
    last = None
    for arm, sentence in sentences.findings(result):
        findings += [_text(arm, "bold")] * (arm != last) + [Padding.indent(_text(sentence), 2)]
        last = arm
    blocks: list[Sequence[RenderableType]] = [
        [_text(answer(result), "bold")],
        [line for line in head if line],
        *(_table(table) for table in tables.tables(result)),
        findings,
        [_text(sentence, "dim") for sentence in sentences.footnotes(result)],
    ]
    spaced = [part for block in blocks if block for part in (Text(), *block)]
    return Group(*spaced[1:])


def render(result: Analysis) -> str:
    text = io.StringIO()
    Console(file=text, width=80, color_system=None, force_jupyter=False).print(renderable(result))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _table(table: tables.Table) -> list[RenderableType]:
    grid = Table(box=_RULE, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for name, kind in zip(table.header, table.kinds, strict=True):
        grid.add_column(_text(name), justify="right" if kind == "number" else "left", overflow="fold")
    # Other columns wrap first, so that a name of ordinary length stays whole.
    grid.columns[0].no_wrap = all(cell_len(row[0]) <= _NAME_WIDTH for row in table.rows)
    for arm, *rest in table.rows:
        cells = zip([_broken_at_commas(arm), *rest], table.kinds, strict=True)
        grid.add_row(*(_text(cell, _COLOURS[cell] if kind == "verdict" else "") for cell, kind in cells))
    return [_text(table.caption, "bold"), grid] if table.caption else [grid]


def _broken_at_commas(name: str) -> str:
    """A long arm on several lines, none of which ends inside an option's value."""
    lines = [""]
    for part in re.split(r"(?<=[,:])", name):
        if lines[-1] and cell_len(lines[-1] + part) > _NAME_WIDTH:
            lines.append("")
        lines[-1] += part
    return "\n".join(lines)


def _text(text: str, style: str = "") -> Text:
    """Text that is never markup, an emoji code or an escape sequence."""
    return Text(sentences.printable(text), style)
