"""Output formats. To add one, write a module with `render(result) -> str` and name it in FORMATS."""

from importlib import import_module

from actlab.errors import unknown
from actlab.results.statistics.analysis import Analysis

FORMATS = {
    "text": "terminal",
    "html": "page",
    "json": "json_export",
    "csv": "csv_export",
    "markdown": "markdown",
    "latex": "latex",
}
"""Format -> its module in this package. Each is imported on first use, since Rich and Jinja load slowly."""


def render(result: Analysis, format: str) -> str:
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    return str(import_module(f"{__name__}.{FORMATS[format]}").render(result))
