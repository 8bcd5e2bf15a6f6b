"""Mistakes that a user can fix, worded so that they can."""

from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path


class UsageError(ValueError):
    """Bad input. The message names the cause and the fix; the command line prints it and exits 2."""


class FatalRunError(UsageError):
    """Raised by a run for a mistake that every other run would repeat. It stops the comparison."""


def unknown(kind: str, name: str, choices: Iterable[str], like: str = "") -> UsageError:
    """The error for a name that is not among `choices`, with the choice nearest to it, or to `like`."""
    valid = list(choices)
    nearest = get_close_matches(like or name.lower(), valid, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UsageError(f"Unknown {kind} {name!r}.{hint} Choices: {', '.join(valid) or 'none'}.")


def missing_path(kind: str, path: Path, names: Iterable[str] = ()) -> UsageError:
    """The error for a path that does not exist, with the nearest path that does, or one of `names`."""
    parent = next(folder for folder in (*path.parents, Path()) if folder.is_dir())
    wrong, *rest = path.relative_to(parent).parts
    options = {entry.name: str(entry.joinpath(*rest)) for entry in parent.iterdir()}
    options |= {name: name for name in names if parent == Path()}
    nearest = [options[name] for name in get_close_matches(wrong, options, n=2) if name != wrong]
    hint = f"Did you mean {nearest[0]!r}?" if nearest else "Check the path."
    return UsageError(f"No such {kind}: {str(path)!r}. {hint}")
