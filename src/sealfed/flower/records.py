"""How sealfed's bytes ride in Flower's messages."""

from flwr.app import Array, ArrayRecord

STYPE = "sealfed"
# Nodes that are not wrapped have no handler for these types, so they fail before they train.
ACTION = "sealfed"
UPLOAD, FINAL = "query.sealfed_upload", "query.sealfed_final"


def packed(**parts: bytes) -> ArrayRecord:
    return ArrayRecord(
        {name: Array("uint8", (len(data),), STYPE, data) for name, data in parts.items()}
    )


def is_packed(record: ArrayRecord) -> bool:
    return any(array.stype == STYPE for array in record.values())
