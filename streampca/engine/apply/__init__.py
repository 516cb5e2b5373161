"""Applying a model to rows, in memory or into a file.

An `Operation` turns a block of rows into results. An `Application` runs one over a source, in one
pass. A `Use`, such as `SCORES`, says how to set that up for a model, and how to describe its file.
"""
