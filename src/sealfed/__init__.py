"""Federated learning in which the server adds up updates that it cannot read."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sealfed.base.errors import (
    ConfigError,
    DataError,
    FederationError,
    MessageError,
    PrecisionError,
    SealfedError,
    UpdateError,
)

if TYPE_CHECKING:
    from sealfed.config.settings import Config
    from sealfed.methods.base import Learner, Method
    from sealfed.output.status import status
    from sealfed.protection.ckks.adder import add
    from sealfed.protection.ckks.key import SecretKey
    from sealfed.protection.encoding.layout import Layout
    from sealfed.protection.requests import share
    from sealfed.runtime.deploy.client import check, join
    from sealfed.runtime.deploy.identities import identity
    from sealfed.runtime.deploy.provisioning import provision
    from sealfed.runtime.deploy.server import serve
    from sealfed.runtime.result import Result
    from sealfed.runtime.simulation.federation import run
    from sealfed.tools.audit.runner import audit
    from sealfed.tools.evaluate import evaluate
    from sealfed.tools.export.runner import export
    from sealfed.tools.plan.forecast import plan
    from sealfed.tools.predict import predict
    from sealfed.tools.sweep.runner import sweep

__version__ = "0.2.0"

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
    "check",
    "evaluate",
    "export",
    "identity",
    "join",
    "plan",
    "predict",
    "provision",
    "run",
    "serve",
    "share",
    "status",
    "sweep",
]

# Imported on first use, so that neither a server nor `--help` waits for torch.
_MODULES = {
    "Config": "config.settings",
    "Layout": "protection.encoding.layout",
    "Learner": "methods.base",
    "Method": "methods.base",
    "Result": "runtime.result",
    "SecretKey": "protection.ckks.key",
    "add": "protection.ckks.adder",
    "audit": "tools.audit.runner",
    "check": "runtime.deploy.client",
    "evaluate": "tools.evaluate",
    "export": "tools.export.runner",
    "identity": "runtime.deploy.identities",
    "join": "runtime.deploy.client",
    "provision": "runtime.deploy.provisioning",
    "serve": "runtime.deploy.server",
    "plan": "tools.plan.forecast",
    "predict": "tools.predict",
    "run": "runtime.simulation.federation",
    "share": "protection.requests",
    "status": "output.status",
    "sweep": "tools.sweep.runner",
}


def __getattr__(name: str) -> Any:
    if name == "flower":
        return import_module("sealfed.flower")
    if name not in _MODULES:
        raise AttributeError(f"module 'sealfed' has no attribute {name!r}")
    return getattr(import_module(f"sealfed.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
