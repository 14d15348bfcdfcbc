"""What sites and the server take from Flower's private modules. A minor release may move these."""

import sealfed.flower  # noqa: F401  It switches Flower's telemetry off, so it comes first.

# isort: split
from flwr.common.constant import HEARTBEAT_MIN_INTERVAL, Status
from flwr.common.serde import message_from_proto
from flwr.proto.fleet_pb2 import ActivateNodeRequest, PullMessagesRequest
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import ObjectTree, PullObjectRequest, PushObjectRequest
from flwr.proto.node_pb2 import Node
from flwr.supernode.fleet_http_client import FleetHttpClient

__all__ = [
    "HEARTBEAT_MIN_INTERVAL",
    "ActivateNodeRequest",
    "FleetHttpClient",
    "Node",
    "ObjectTree",
    "PullMessagesRequest",
    "PullObjectRequest",
    "PushObjectRequest",
    "SendNodeHeartbeatRequest",
    "Status",
    "message_from_proto",
]
