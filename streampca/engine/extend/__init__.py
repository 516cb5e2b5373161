"""Adding rows to sums, so that each counts once."""
