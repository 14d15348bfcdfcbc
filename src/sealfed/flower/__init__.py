"""Encryption for an existing Flower app: `ClientApp` for nodes, `Encrypted` for the strategy."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# Flower reads these as it is imported.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"

if TYPE_CHECKING:
    from sealfed.flower.client import ClientApp
    from sealfed.flower.strategy import Encrypted

__all__ = ["ClientApp", "Encrypted"]

_HOMES = {"ClientApp": "client", "Encrypted": "strategy"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sealfed.flower' has no attribute {name!r}")
    return getattr(import_module(f"sealfed.flower.{_HOMES[name]}"), name)
