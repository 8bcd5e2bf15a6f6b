"""Statistics, the result type, its table and its page. Needs no torch."""

from actlab.results.direction import lower_is_better
from actlab.results.record import FORMAT, NewerFormatError, Record, Study
from actlab.results.render import FORMATS
from actlab.results.result import Result, summarise
from actlab.results.scores import judge
from actlab.results.statistics.analysis import undecided

__all__ = [
    "FORMAT",
    "FORMATS",
    "NewerFormatError",
    "Record",
    "Result",
    "Study",
    "judge",
    "lower_is_better",
    "summarise",
    "undecided",
]
