"""The cohort table. All its sums are in the opening round, so that they have the same members."""

from sealfed.methods.base import Method

METHOD = Method(lambda site: None, trains="either")
