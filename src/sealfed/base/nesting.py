"""How deeply JSON and TOML may nest. Python's parsers, and much code after them, recurse."""

from typing import Any

DEEPEST = 100
TOO_DEEP = f"is nested more than {DEEPEST} levels deep, which is the limit. Flatten it"


def is_too_deep(value: Any) -> bool:
    level: list[Any] = [[value]]
    for _ in range(DEEPEST + 1):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (list, dict))
        ]
        if not level:
            return False
    return True
