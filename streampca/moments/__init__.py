"""The statistics of rows in memory: summaries that merge exactly. Nothing here opens a file."""
