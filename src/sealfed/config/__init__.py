"""A study's settings: their schema, their loading, and which of them sites must share."""
