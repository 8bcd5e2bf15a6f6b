"""Reading a length of time that a user gave."""

import math
import re

from actlab.errors import UsageError

_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def parse_budget(budget: str | float) -> float:
    """The seconds in a number of seconds, or in text such as "90s", "20m" or "1.5h"."""
    found = re.fullmatch(r"(\d*\.?\d+(?:e[-+]?\d+)?) ?([a-z]*)", str(budget).strip().lower())
    if found and found[2] in _UNITS and 0 < (seconds := float(found[1]) * _UNITS[found[2]]) < math.inf:
        return seconds
    raise UsageError(f"The budget is a length of time, such as 90s, 20m or 2h, not {budget!r}.")
