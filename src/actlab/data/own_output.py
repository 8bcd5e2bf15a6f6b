"""Recognises what actlab wrote, wherever it lies, so that results never become training data."""

import re
from collections.abc import Iterable

HEAD_BYTES = 2**16
"""How much of a file `is_own_output` needs."""

_RUN = re.compile(r"-(test|tune|equal_time)-\d+-[0-9a-f]{20}\b|\b[0-9a-f]+\.reused$")
_STARTS = re.compile(
    rb"""(\xef\xbb\xbf)?(
        [^\n]{0,8}Written\ by\ actlab                            # a log, or any new kind of file
      | \{\s*"arm":[^{]*"seed":[^{]*"phase":                     # a record
      | \{\s*"format":[^{]*"activation":                         # a saved network's description
      | \{[^{]*"metric":[^{]*"arms":                             # --json
      | "?arm"?[,;]"?seed"?[,;]"?phase"?[,;]"?status             # --csv
    )""",
    re.VERBOSE,
)
_ANYWHERE = re.compile(
    rb"""\n(
        <div\ class="actlab">                                    # the page
      | \d[^\n]*\ Runs\ are\ stored\ in\                         # progress, redirected
      | \[\d+(/\d+\+?)?\]\ [^\n]*,\ seed\ \d+[:,]
    )""",
    re.VERBOSE,
)
_FOOTNOTE = b"er is better. Means cover"  # Of every report: terminal, Markdown and LaTeX.


def is_own_output(head: bytes) -> bool:
    """Whether actlab wrote the file that starts with these bytes."""
    return bool(_STARTS.match(head) or _ANYWHERE.search(b"\n" + head) or _FOOTNOTE in head)


def without_runs(names: Iterable[str]) -> list[str]:
    """These relative paths, less those named for a run, and the report, weights and logs beside them."""
    names = list(names)
    folders = {"".join(name.rpartition("/")[:2]) for name in names if _RUN.search(name)}
    beside = tuple(folder + own for folder in folders for own in ("logs/", "weights.", "report.html"))
    return [name for name in names if not (_RUN.search(name) or name.startswith(beside))]
