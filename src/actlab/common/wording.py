"""Numbers, names and errors as they appear in messages and file names."""

import re


def plural(count: int, noun: str) -> str:
    """Such as "1 run" or "1,200 runs"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def last_line(traceback: object) -> str:
    """The last line of a traceback or of an exception's message. Empty for None."""
    return str(traceback or "").strip().rpartition("\n")[2]


def first_line(error: BaseException) -> str:
    """The first line of an exception's message, or its type if it has none."""
    return (str(error).strip() or repr(error)).splitlines()[0]


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 90 else f"{minutes // 60} h {minutes % 60} min"


def slug(text: str) -> str:
    """Text as part of a file name that every system accepts."""
    return re.sub(r"[^A-Za-z0-9_]+", "-", text)[-48:].strip("-") or "run"
