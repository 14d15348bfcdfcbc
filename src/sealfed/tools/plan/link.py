"""How long messages take over the network between the sites and the server."""

import math
from dataclasses import dataclass

from sealfed.base.errors import ConfigError
from sealfed.protection.pricing import Cost
from sealfed.runtime.deploy.mailbox import CHUNK, SMALL_REPLY

_SEGMENT, _PACKET = 1448, 1500  # Bytes of TCP's payload, and on the wire.


@dataclass(frozen=True)
class Link:
    bandwidth: float  # Mbit/s each way, which all the sites share.
    latency: float  # Milliseconds there and back.
    loss: float  # Percent of packets.

    def __post_init__(self) -> None:
        if not (self.bandwidth > 0 and 0 <= self.latency < math.inf and 0 <= self.loss < 100):
            raise ConfigError(
                "The bandwidth must be above 0, the latency 0 or more, and the loss from 0 to 100."
            )

    def seconds(self, cost: Cost, sites: int) -> float:
        """For one round, from its cost over all of its sites."""
        up, down, round_trip = cost["up"] / sites, cost["down"] / sites, self.latency / 1000
        # A site fetches each message and posts its reply. A large reply first asks for room.
        requests = 2 * cost["exchanges"] / sites + (up > SMALL_REPLY) + up // CHUNK + down // CHUNK
        rate = self.bandwidth * 1e6 / 8 * _SEGMENT / _PACKET / sites
        if self.loss and round_trip:
            # Mathis and others (1997), for a TCP that slows down at every loss.
            rate = min(rate, _SEGMENT / round_trip * math.sqrt(1.5 / (self.loss / 100)))
        return requests * round_trip + (up + down) / rate
