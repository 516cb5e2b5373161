"""Matplotlib pictures of a model and of its scores. Each function takes an `ax` and returns it.

Matplotlib is imported on first use, since Dask workers load this package to bin scores.
"""

from streampca.plot.loadings import components
from streampca.plot.points import scores
from streampca.plot.spectrum import compression, cumulative, reconstruction_error, scree

__all__ = ["components", "compression", "cumulative", "reconstruction_error", "scores", "scree"]
