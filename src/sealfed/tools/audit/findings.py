"""What an attack found, beside the truth."""

from dataclasses import dataclass, field
from typing import Any

RECOVERED = 0.9  # An example counts as recovered from this ROUGE-L or similarity up.
SHOWN = 12

BLIND = "blind guess"


@dataclass(frozen=True)
class Finding:
    name: str
    scores: dict[str, Any]
    exhibits: list[dict[str, Any]] = field(default_factory=list)  # Private, and for the page alone.

    def public(self) -> dict[str, Any]:
        return {"name": self.name, "token_recall": None, "token_precision": None} | self.scores
