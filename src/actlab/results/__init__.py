"""Statistics, the result type, its table and its page. Needs no torch."""

from actlab.results.record import FORMAT, NewerFormatError, Record, Study

__all__ = ["FORMAT", "NewerFormatError", "Record", "Study"]
