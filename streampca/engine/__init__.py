"""Whole jobs, as passes over a source. `conductor` is where to start."""
