"""The rows of the table that one site uses while the sites agree on the schema."""

from dataclasses import dataclass

from sealfed.data.cells import Indices


@dataclass(frozen=True)
class SiteRows:
    name: str
    rows: Indices  # Its training rows.
    groups: Indices | None = None  # With data.group, the group of each row of the table.
