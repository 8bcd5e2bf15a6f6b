"""From records to verdicts. NumPy and SciPy only; docs/verdicts.md explains the method."""
