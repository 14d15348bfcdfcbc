"""The files of Stata, SPSS and SAS, read by ReadStat."""

import io

import pandas as pd

READERS = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}


def read(content: bytes, suffix: str, encoding: str, limit: int) -> pd.DataFrame:
    """A coded value becomes its label, and a value that is declared missing becomes NaN."""
    import pyreadstat

    reader = getattr(pyreadstat, READERS[suffix])
    # Most of these files name their own encoding.
    options = {} if encoding == "utf-8" or suffix == ".por" else {"encoding": encoding}
    try:
        _, metadata = reader(io.BytesIO(content), metadataonly=True, **options)
        # SPSS and SAS compress their rows.
        row_bytes = sum(metadata.variable_storage_width.values())
        if (size := (metadata.number_rows or 0) * row_bytes) > limit:
            raise ValueError(f"it unpacks to {size:,} bytes, and the limit is {limit:,}")
        table, metadata = reader(io.BytesIO(content), **options)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, OverflowError) as error:
        raise ValueError(error) from None
    labels = metadata.variable_value_labels
    return pd.DataFrame({name: _cells(table[name], labels.get(name)) for name in table})


def _cells(column: pd.Series, labels: dict[object, str] | None) -> pd.Series:
    """These formats store whole numbers as floats, and missing text as empty text."""
    if pd.api.types.infer_dtype(column) in ("floating", "integer"):
        column = pd.to_numeric(column)
        if (column.dropna() % 1 == 0).all() and not (column.abs() > 2**53).any():
            column = column.astype("Int64")
    if labels and column.isin(list(labels)).any():
        codes = column.astype(object)
        column = codes.map(lambda code: labels.get(code, str(code)), na_action="ignore")
    if pd.api.types.infer_dtype(column) == "string":
        column = column.astype(str).str.strip()
        return column.where(column != "")
    return column
