"""Inputs as matrices: which array, which way round, and which labels. No statistics."""

from streampca.sources.opening import open_source
from streampca.sources.source import Source

__all__ = ["Source", "open_source"]
