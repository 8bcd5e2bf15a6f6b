"""How scores and times are written, the same in every format."""

import math

from actlab.results.statistics.analysis import Analysis
from actlab.results.statistics.summary import Interval

NOTHING = "-"


class Numbers:
    """Formats every score of one result alike, with the digits that its spread can support."""

    def __init__(self, result: Analysis) -> None:
        rows = result.arms + result.equal_time_arms
        sizes = sorted(abs(row.mean) for row in rows if row.mean) or [1.0]
        halves = [(row.ci95[1] - row.ci95[0]) / 2 for row in rows if row.ci95]
        finest = min((half for half in halves if half > 0), default=sizes[0] / 100)
        leading = math.floor(math.log10(sizes[0]))
        decimals = min(max(1 - math.floor(math.log10(max(finest, 1e-300))), 3 - leading), 5 - leading)
        in_percent = result.study.metric == "accuracy" and "test_images" in result.setup
        self.format = ".2f" if in_percent else f".{max(decimals, 0)}f" if decimals <= 8 else ".4g"

    def __call__(self, value: float | None, interval: Interval | None = None, sign: str = "") -> str:
        if value is None:
            return NOTHING
        text = format(value, sign + (self.format if abs(value) < 1e7 else ".4g"))
        if not interval:
            return text
        half = (interval[1] - interval[0]) / 2
        return f"{text} ± {half:.0f}" if 100 <= half < 1e7 else f"{text} ± {self(half)}"


def in_seconds(seconds: float | None) -> str:
    if seconds is None:
        return NOTHING
    return f"{seconds:,.0f}" if seconds >= 99.95 else f"{seconds:#.3g}" if seconds >= 1 else f"{seconds:.3f}"
