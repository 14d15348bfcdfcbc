"""Arrow tables, which Parquet files and Hugging Face datasets are, as a language model reads them.

A model learns how a value is spelt, so none may change on its way to pandas.
"""

import json
from typing import Any

import pandas as pd
import pyarrow as pa


class Struct(dict[str, Any]):
    """An object from Arrow, which gives it a null for each key that only other rows have."""


def exact(table: pa.Table) -> pd.DataFrame:
    """Whole numbers stay whole beside a gap, a map is a dict, and Arrow's JSON type is decoded."""
    frame: pd.DataFrame = table.to_pandas(integer_object_nulls=True, maps_as_pydicts="lossy")
    for field, column in zip(table.schema, table.columns, strict=True):
        if _holds_json(field.type):
            cells = [_decoded(cell, field.type) for cell in column.to_pylist()]
            frame[field.name] = pd.Series(cells, frame.index, object)
        elif pa.types.is_struct(field.type):
            frame[field.name] = frame[field.name].map(Struct, na_action="ignore")
    return frame


def table_of(rows: Any) -> pa.Table:
    """From a Hugging Face Dataset, or anything that Arrow can convert, such as a Polars frame."""
    return rows.with_format("arrow")[:] if hasattr(rows, "with_format") else pa.table(rows)


def _is_json(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _holds_json(kind: pa.DataType) -> bool:
    return _is_json(kind) or any(_holds_json(kind.field(i).type) for i in range(kind.num_fields))


def _decoded(value: Any, kind: pa.DataType) -> Any:
    if value is None:
        return None
    if _is_json(kind):
        return json.loads(value)
    if pa.types.is_struct(kind):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    if pa.types.is_map(kind):
        return {key: _decoded(each, kind.item_type) for key, each in value}
    if isinstance(value, list):
        return [_decoded(each, kind.value_type) for each in value]
    return value
