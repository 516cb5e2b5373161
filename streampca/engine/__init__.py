"""Passes over a source: planning them, and running them as Dask graphs over ranges of rows."""
