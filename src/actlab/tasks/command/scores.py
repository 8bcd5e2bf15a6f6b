"""The values of a metric, in what a script prints or in a file that it writes."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from actlab.data.tables import read_table
from actlab.errors import UsageError

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)|\x08")
_NUMBER = r"[-+−]?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"
# Between a name and its value: a unit, quotes, a sign or a table's rule, and a wrapper such as `tensor(`.
_VALUE = (
    r"""(?:\ ?[(\[]%[)\]])?(?:[\s"':=|│┃≈]|->|\s-\s|\b(?:is|of|was)\b){1,200}(?:[\w.]{1,20}\()?"""
    # A bracket must hold the value alone: not `(10000 images)`, nor a list of every epoch's.
    r"(?:[\[(](?=[^\s,\])]+[\])]))?"
    rf"(?P<value>{_NUMBER}|[-+]?(?:nan|inf|infinity|null)\b)"
)
_QUALIFIERS = (
    "best|min|max|minimum|maximum|lowest|highest|previous|prev|initial|baseline|target|std|ema|"
    "train|training|val|valid|validation|eval|dev|test"
)
"""Words that make another metric of the name after them: `best val loss` is not `val loss`."""
_JOINERS = r"[\s_/.-]"
_NAMED_VALUE = re.compile(rf"\b(?P<name>(?:(?:{_QUALIFIERS}) )*[a-z][\w/@.-]{{0,60}}){_VALUE}", re.I)


def plain(text: str) -> str:
    """Without the codes that colour a terminal's text or move its cursor."""
    return _ESCAPES.sub("", text)


def _words(name: str) -> list[str]:
    return re.split(f"{_JOINERS}+", name.strip(" :=").lower())


def printed_values(lines: Iterable[str], metric: str) -> list[float]:
    """Each number that follows the metric's name, in which case and the signs between words are free.

    A qualified name, such as `test accuracy` for `accuracy`, counts only if the name occurs in no other form.
    """
    words = _words(metric)
    name = f"{_JOINERS}{{1,3}}".join(map(re.escape, words))
    pattern = re.compile(
        rf"(?<!\w)(?<!\w[/.-])(?P<qualifier>(?:(?:{_QUALIFIERS}) ){{0,3}}){name}{_VALUE}", re.I
    )
    found: dict[str, list[float]] = defaultdict(list)
    for line in map(plain, lines):
        for match in pattern.finditer(line) if words[-1] in line.lower() else ():
            found[match["qualifier"].lower()].append(_number(match["value"]))
    if "" not in found and len(found) > 1:
        choices = ", ".join(repr(qualifier + metric) for qualifier in found)
        raise UsageError(f"The script prints several kinds of {metric!r}. Give --metric one of: {choices}.")
    return found.get("") or next(iter(found.values()), [])


def printed_names(lines: Iterable[str]) -> list[str]:
    """The names that a number follows, for a message."""
    return list(dict.fromkeys(match["name"] for line in lines for match in _NAMED_VALUE.finditer(line)))


def suggest(metric: str, names: list[str]) -> str:
    near = get_close_matches(metric, names, 5, 0.4) or names[-5:]
    return f" Names that --metric could take: {', '.join(map(repr, near))}." if near else ""


def stored_values(path: Path, metric: str) -> list[float]:
    """The metric's values in a JSON file, at any depth, or in its column of a table."""
    content: Any
    try:
        content = json.loads(path.read_bytes())
    except ValueError:
        content = [row.cells for row in read_table(path)]
    leaves = list(_leaves(content, ()))
    wanted, found = _words(metric), defaultdict[tuple[str, ...], list[float]](list)
    for keys, value in leaves:
        if not keys or any(_words(" ".join(keys[start:])) == wanted for start in range(len(keys))):
            found[keys].append(value)
    nearest = [keys for keys in found if len(keys) == min(map(len, found))]
    if len(nearest) != 1:
        names = list(dict.fromkeys(".".join(keys) for keys in nearest or (keys for keys, _ in leaves)))
        problem = "several kinds of" if nearest else "no number for"
        raise UsageError(f"{path.name} has {problem} {metric!r}.{suggest(metric, names)}")
    return found[nearest[0]]


def _leaves(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], float]]:
    """Each number, with the keys that lead to it. Empty cells are rows that logged something else."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, (*keys, key))
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, keys)
    elif not isinstance(value, bool):
        with suppress(ValueError):
            yield keys, math.nan if value is None else float(str(value).removesuffix("%"))


def _number(text: str) -> float:
    return math.nan if text.lower() == "null" else float(text.replace(",", "").replace("−", "-"))
