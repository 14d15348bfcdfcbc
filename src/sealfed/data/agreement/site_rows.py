"""A site's view of the table in the opening round."""

from dataclasses import dataclass

from sealfed.data.cells import Rows


@dataclass(frozen=True)
class SiteRows:
    name: str
    rows: Rows  # Its training rows.
    groups: Rows | None = None  # With data.group, the group of each row of the table.
