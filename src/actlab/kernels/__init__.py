"""Fast paths made from the formulas."""
