"""What only the server takes from Flower's private modules. These take half a second to import."""

import sealfed.flower  # noqa: F401  It switches Flower's telemetry off, so it comes first.

# isort: split
from flwr.app.message.message import make_message
from flwr.supercore.error import http_error_translator
from flwr.supercore.protobuf.translation import ProtobufTranslationMiddleware
from flwr.superlink.routers.fleet.router import router as fleet_router

__all__ = ["ProtobufTranslationMiddleware", "fleet_router", "http_error_translator", "make_message"]
