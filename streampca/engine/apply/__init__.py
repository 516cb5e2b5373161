"""Applying a model to rows, in memory or into a file."""
