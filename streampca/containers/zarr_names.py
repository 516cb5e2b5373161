"""The names that mark a folder as a Zarr group or array."""

METADATA_FILES = ("zarr.json", ".zgroup", ".zarray")
