"""What an Arrow schema says of each column."""

import json
import re
from functools import lru_cache
from typing import Any

import numpy as np

from streampca.errors import require
from streampca.sources.tables.columns import FLOAT64, SPARK_FIELDS, Column, Kind, index_name

pa = require("pyarrow", "Reading Arrow and Parquet")

PERIOD = "pandas.period"


def columns_of(schema: Any, notes: dict[str, Any]) -> list[Column]:
    """`notes` are pandas' own about the columns. streampca also notes the labels of its scores."""
    index = notes.get("index_columns", [])
    written = json.loads((schema.metadata or {}).get(b"streampca_labels", "[]"))
    # Parquet gives categories that are numbers back as plain numbers.
    categories = {
        note.get("field_name", note["name"])
        for note in notes.get("columns", [])
        if note.get("pandas_type") == "categorical"
    }
    columns = []
    for field in schema:
        column = column_of(field)
        if column.name in categories:
            column = Column(column.name, Kind.CATEGORY, column.dtype)
        if column.name in index:
            name = None if re.fullmatch(r"__index_level_\d+__", column.name) else column.name
            name = index_name(name, index.index(column.name), len(index))
            column = column._replace(name=name, role="the index")
        elif column.name in written:
            column = column._replace(role="a label of the scores")
        columns.append(column)
    return columns


def column_of(field: Any) -> Column:
    kind, dtype, width = _described(field.type)
    if extension := extension_of(field)[0]:
        if extension == PERIOD:
            kind = Kind.TIME
        elif extension == "arrow.bool8":
            kind = Kind.BOOLEAN
        elif kind not in (Kind.VECTOR, Kind.NESTED):
            kind = Kind.OTHER  # Whatever numbers it is stored as, they stand for something else.
    return Column(field.name, kind, dtype, width=width)


def extension_of(field: Any) -> tuple[str, bytes]:
    """An extension type's name and settings, whether or not this process has registered it."""
    if isinstance(kind := field.type, pa.BaseExtensionType):
        settings = kind.__arrow_ext_serialize__() if isinstance(kind, pa.ExtensionType) else b""
        return kind.extension_name, settings
    notes = field.metadata or {}
    name, settings = (notes.get(b"ARROW:extension:" + key, b"") for key in (b"name", b"metadata"))
    return name.decode(), settings


def is_list(kind: Any) -> bool:
    return pa.types.is_nested(kind) and hasattr(kind, "value_type") and not pa.types.is_map(kind)


def _described(kind: Any) -> tuple[Kind, np.dtype, int]:
    """A type's kind, the type of its numbers, and its width if that is fixed."""
    if isinstance(kind, pa.BaseExtensionType):
        return _described(kind.storage_type)
    if not pa.types.is_nested(kind):
        return *_scalar(kind), 0
    if pa.types.is_struct(kind):
        fields = {field.name: field.type for field in kind}
        if fields.keys() == SPARK_FIELDS:
            return Kind.VECTOR, FLOAT64, 0
        if fields.keys() == {"data", "shape"} and is_list(fields["data"]):
            return _described(fields["data"])
    elif is_list(kind):
        inner, dtype, width = _described(kind.value_type)
        size = getattr(kind, "list_size", 0)
        if inner in (Kind.FLOAT, Kind.INTEGER, Kind.BOOLEAN):
            return Kind.VECTOR, dtype, size
        if inner is Kind.VECTOR and is_list(kind.value_type):
            return Kind.VECTOR, dtype, size * width
    return Kind.NESTED, FLOAT64, 0


@lru_cache(maxsize=64)  # A wide table asks about a few types thousands of times.
def _scalar(kind: Any) -> tuple[Kind, np.dtype]:
    types = pa.types
    if types.is_boolean(kind):
        return Kind.BOOLEAN, np.dtype(bool)
    if types.is_integer(kind):
        sign = "i" if types.is_signed_integer(kind) else "u"
        return Kind.INTEGER, np.dtype(f"{sign}{kind.byte_width}")
    if types.is_floating(kind):
        return Kind.FLOAT, np.dtype(f"f{kind.byte_width}")
    if types.is_decimal(kind):
        return Kind.FLOAT, FLOAT64
    if types.is_null(kind):
        return Kind.BLANK, np.dtype(np.float32)
    if types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind):
        return Kind.TEXT, FLOAT64
    if types.is_dictionary(kind):
        return Kind.CATEGORY, FLOAT64
    return Kind.TIME if types.is_temporal(kind) else Kind.OTHER, FLOAT64
