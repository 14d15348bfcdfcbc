"""Federated learning in which the server adds up updates that it cannot read."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sealfed.errors import (
    ConfigError,
    DataError,
    FederationError,
    MessageError,
    PrecisionError,
    SealfedError,
    UpdateError,
)

if TYPE_CHECKING:
    from sealfed.auditing.running import audit
    from sealfed.ckks.adder import add
    from sealfed.ckks.key import SecretKey
    from sealfed.ckks.layout import Layout
    from sealfed.config import Config
    from sealfed.deploy.member import join
    from sealfed.deploy.provisioning import provision
    from sealfed.deploy.server import serve
    from sealfed.methods.base import Learner, Method
    from sealfed.planning.forecast import plan
    from sealfed.prediction import predict
    from sealfed.protection.base import share
    from sealfed.result import Result
    from sealfed.simulate import run
    from sealfed.sweeps.running import sweep

__all__ = [
    "Config",
    "ConfigError",
    "DataError",
    "FederationError",
    "Layout",
    "Learner",
    "MessageError",
    "Method",
    "PrecisionError",
    "Result",
    "SealfedError",
    "SecretKey",
    "UpdateError",
    "add",
    "audit",
    "join",
    "plan",
    "predict",
    "provision",
    "run",
    "serve",
    "share",
    "sweep",
]

# Imported on first use, so that neither a server nor `--help` waits for torch.
_HOMES = {
    "Config": "config",
    "Layout": "ckks.layout",
    "Learner": "methods.base",
    "Method": "methods.base",
    "Result": "result",
    "SecretKey": "ckks.key",
    "add": "ckks.adder",
    "audit": "auditing.running",
    "join": "deploy.member",
    "provision": "deploy.provisioning",
    "serve": "deploy.server",
    "plan": "planning.forecast",
    "predict": "prediction",
    "run": "simulate",
    "share": "protection.base",
    "sweep": "sweeps.running",
}


def __getattr__(name: str) -> Any:
    if name == "flower":
        return import_module("sealfed.flower")
    if name not in _HOMES:
        raise AttributeError(f"module 'sealfed' has no attribute {name!r}")
    return getattr(import_module(f"sealfed.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
