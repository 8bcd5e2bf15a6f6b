"""Tools that measure actlab itself."""
