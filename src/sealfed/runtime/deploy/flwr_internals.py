"""All that sealfed takes from Flower's private modules. Any minor release may move these."""

import sealfed.flower  # noqa: F401  It switches Flower's telemetry off, so it comes first.

# isort: split
from flwr.app.message.message import make_message
from flwr.common.constant import HEARTBEAT_MIN_INTERVAL, Status
from flwr.common.serde import message_from_proto
from flwr.proto.fleet_pb2 import ActivateNodeRequest, PullMessagesRequest
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import ObjectTree, PullObjectRequest, PushObjectRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.error import http_error_translator
from flwr.supercore.protobuf.translation import ProtobufTranslationMiddleware
from flwr.superlink.routers.fleet.router import router as fleet_router
from flwr.supernode.fleet_http_client import FleetHttpClient

__all__ = [
    "HEARTBEAT_MIN_INTERVAL",
    "ActivateNodeRequest",
    "FleetHttpClient",
    "Node",
    "ObjectTree",
    "ProtobufTranslationMiddleware",
    "PullMessagesRequest",
    "PullObjectRequest",
    "PushObjectRequest",
    "SendNodeHeartbeatRequest",
    "Status",
    "fleet_router",
    "http_error_translator",
    "make_message",
    "message_from_proto",
]
