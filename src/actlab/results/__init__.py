"""Statistics, the result type, its table and its page. Needs no torch."""
