"""A command's words, and the placeholders in them. No shell reads them, so a value stays in its word."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from itertools import pairwise
from pathlib import Path

from actlab.errors import UsageError

BUILT_IN = ("seed", "arm", "split", "budget")
_PLACEHOLDER = re.compile(
    r"(?<!\$)\{(?P<doubled>\{)?"
    r"(?P<name>[A-Za-z_]\w*)(?:=(?P<default>[^{}]+)|(?<=\{budget)\*(?P<factor>\d+(?:\.\d+)?))?"
    r"\}(?(doubled)\})"
)
_OPERATORS = {"&&", "||", "|", ">", ">>", "<", "2>", "2>&1", "&", ";"}
_SHELLS = {"sh", "bash", "zsh", "dash", "ksh", "fish"}


def split_command(command: str | Sequence[str | Path]) -> list[str]:
    """The words of a command, quoted as for a POSIX shell. A list is taken as it is."""
    if not isinstance(command, str):
        words = [str(word) for word in command]
    else:
        try:
            words = shlex.split(command.replace("\\\n", ""))
        except ValueError as error:
            raise UsageError(f"Cannot read the command {command!r}: {str(error).lower()}.") from None
        for operator in _OPERATORS.intersection(words, command.split()):
            raise UsageError(
                f"No shell reads --run, so {operator!r} has no meaning there. "
                "Put the steps in a shell script, and run that."
            )
        words = [str(Path.home()) + word[1:] if word.startswith("~/") else word for word in words]
    if not split_variables(words)[1]:
        raise UsageError('--run needs a command, such as "python train.py --seed {seed}".')
    return words


def split_variables(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """The `NAME=value` words that a command starts with, and the rest."""
    count = next((i for i, word in enumerate(words) if not re.match(r"[A-Za-z_]\w*=", word)), len(words))
    return {word.partition("=")[0]: word.partition("=")[2] for word in words[:count]}, words[count:]


def placeholders(words: Iterable[str]) -> dict[str, bool]:
    """The names in braces, each with whether it has a default wherever it stands."""
    found: dict[str, bool] = {}
    for match in (match for word in words for match in _PLACEHOLDER.finditer(word)):
        if not match["doubled"]:
            found[match["name"]] = found.get(match["name"], True) and bool(match["default"])
    return found


def check_filled(words: list[str], options: Iterable[str]) -> None:
    """Braces in a word with spaces, such as Python code, may be the script's own. Others need a value."""
    known = [*BUILT_IN, *options]
    for name, has_default in placeholders(word for word in words if " " not in word).items():
        if name not in known and not has_default:
            near = "".join(f" Did you mean {{{each}}}?" for each in get_close_matches(name.lower(), known, 1))
            raise UsageError(
                f"An arm has no value for {{{name}}}.{near} Set it in each arm, give it a default as in "
                f"{{{name}=0.1}}, or write {{{{{name}}}}} to pass the braces on."
            )


def fill(words: list[str], values: Mapping[str, object]) -> list[str]:
    """Fill in `{name}`, `{name=default}` and `{budget*1000}`. `{{name}}` gives `{name}`."""

    def value(match: re.Match[str]) -> str:
        if match["doubled"]:
            return match[0][1:-1]
        if factor := match["factor"]:
            product = float(str(values["budget"])) * float(factor)
            return f"{product:g}" if "." in factor else str(max(round(product), 1))
        return str(values.get(match["name"], match["default"] or match[0]))

    if not _SHELLS.isdisjoint(Path(word).name for word in words):
        code = [word for flag, word in pairwise(words) if re.fullmatch(r"-[a-z]*c", flag)]
        for text in (str(values[name]) for name in placeholders(code) if name in values):
            if shlex.quote(text) != text:
                raise UsageError(
                    f"A shell would read {text!r} as code. Pass it as an argument of a shell script instead."
                )
    return [_PLACEHOLDER.sub(value, word) for word in words]
