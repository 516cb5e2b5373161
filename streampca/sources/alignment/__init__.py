"""Matching labels by what they mean. Whatever has labels on both sides is never taken by position.

One alignment serves stacked inputs, a model and a later input, two models, masks and weights.
"""

from streampca.sources.alignment.columns import match_columns, spread_over
from streampca.sources.alignment.grids import Sides
from streampca.sources.alignment.meaning import check_meaning, meaning_of

__all__ = ["Sides", "check_meaning", "match_columns", "meaning_of", "spread_over"]
