"""A table file as text cells, with the column names and numbers that trackers and spreadsheets write."""

import ast
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from actlab.data.tables import read_table
from actlab.errors import UsageError, missing_path
from actlab.results.statistics.summary import distinct

MOST_BYTES = 200_000_000
_SECTION = re.compile(r"^(?:(?:params|metrics|config|summary|summary_metrics|tags|data|info)[.:])+|\.value$")


@dataclass(frozen=True)
class Sheet:
    name: str
    columns: list[str]
    rows: dict[str, dict[str, str]]
    """Place, such as "line 7" -> column -> cell. A blank cell may be left out."""

    def named(self, *names: str) -> list[str]:
        """The columns called one of `names`, exactly or else but for case, spacing and a tracker's prefix."""
        keys = set(map(key_of, names))
        exact = [column for column in self.columns if column == names[0]] if len(names) == 1 else []
        return exact or [column for column in self.columns if key_of(column) in keys]

    def cells(self, column: str) -> dict[str, str]:
        return {place: row.get(column, "") for place, row in self.rows.items()}

    def error(self, place: str, problem: str) -> UsageError:
        return UsageError(f"{self.name}, {place}: {problem}")

    def numbers(self, column: str) -> dict[str, float | None]:
        """Place -> the column's number, or None where it is blank. A percent sign is dropped."""
        cells = {place: cell for place, cell in self.cells(column).items() if not is_blank(cell)}
        digits = {place: cell for place, cell in cells.items() if re.search(r"\d", cell)}
        percent = [place for place, cell in digits.items() if cell.endswith("%")]
        if 0 < len(percent) < len(digits):
            raise self.error(percent[0], f"only some of {column!r} is in percent. Write it all one way.")
        decimal_comma = self._has_decimal_commas(column, digits)
        found: dict[str, float | None] = dict.fromkeys(self.rows)
        for place, cell in cells.items():
            text = re.sub(r"(?<=\d)[\s'’](?=\d{3})", "", cell.removesuffix("%").replace("−", "-"))
            text = text.replace(".", "").replace(",", ".") if decimal_comma else text.replace(",", "")
            try:
                found[place] = math.nan if cell.lower() in ("diverged", "#num!") else float(text)
            except ValueError:
                fix = "Write a number, or nan for a diverged run."
                raise self.error(place, f"{column!r} holds {cell[:40]!r}. {fix}") from None
        return found

    def _has_decimal_commas(self, column: str, cells: dict[str, str]) -> bool:
        def fits(cell: str, group: str, point: str) -> bool:
            whole = rf"[1-9]\d{{0,2}}([{group}]\d{{3}})+|[^.,]*"
            return bool(re.fullmatch(rf"[-+−]?({whole})([{point}][^.,]*)?\s?%?", cell))

        commas = [place for place, cell in cells.items() if "," in cell]
        if not commas:
            return False
        as_point, as_comma = (all(fits(cell, *marks) for cell in cells.values()) for marks in (",.", ".,"))
        if as_point != as_comma:
            return as_comma
        problem = f"the comma in {cells[commas[0]]!r} could mark decimals or thousands"
        raise self.error(commas[0], f"{problem}. Write all of {column!r} with decimal points and no commas.")


def is_blank(cell: str) -> bool:
    return cell.lower() in ("", "-", "–", "—", "none", "null", "na", "n/a", "#n/a")


def short_name(column: str) -> str:
    """A column's name without what a tracker adds: "params.lr" and "config.lr.value" give "lr"."""
    return _SECTION.sub("", column) or column


def key_of(column: str) -> str:
    return re.sub(r"[\s_-]+", "_", short_name(column.strip().casefold())).strip("_")


def read(path: Path) -> Sheet:
    """The file's rows. Nested objects become columns such as "config.lr"."""
    if not path.exists():
        raise missing_path("file", path)
    if path.is_dir():
        raise UsageError(f"{str(path)!r} is a folder. Name a CSV or JSONL file, or use `actlab report`.")
    if path.stat().st_size > MOST_BYTES:
        raise UsageError(f"{path.name} is over {MOST_BYTES // 10**6} MB. Export one row for each run.")
    table = list(read_table(path))
    if not table:
        raise UsageError(f"{path.name} holds no runs. It needs a header, and one row for each run.")
    if any(row.label and not row.label.isdigit() for row in table):  # More than pandas' row numbers.
        table = [row._replace(cells={"column 1": row.label} | row.cells) for row in table]
    rows = {row.place: dict(_flattened(row.cells)) for row in table}
    return Sheet(path.name, distinct(column for row in rows.values() for column in row), rows)


def _unpacked(column: str, cell: Any) -> Any:
    """Weights & Biases' export script writes a run's config and summary as Python dicts. Nothing is run."""
    if column not in ("config", "summary") or not isinstance(cell, str) or not cell.startswith("{"):
        return cell

    def value(node: ast.expr) -> Any:
        if isinstance(node, ast.Dict):
            return {str(value(k)): value(v) for k, v in zip(node.keys, node.values, strict=True) if k}
        return node.value if isinstance(node, ast.Constant) else ast.unparse(node)

    try:
        return value(ast.parse(cell, mode="eval").body)
    except (SyntaxError, MemoryError, RecursionError):
        return cell


def _flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, cell in values.items():
        if isinstance(value := _unpacked(name, cell), dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, "" if value is None else str(value).strip()
