"""How long messages take over the network between the sites and the server."""

import math
from dataclasses import dataclass
from pathlib import Path

from sealfed.base.errors import ConfigError
from sealfed.protection.pricing import Cost
from sealfed.runtime.deploy.mailbox import CHUNK, SMALL_REPLY

_SEGMENT, _PACKET = 1448, 1500  # Bytes of TCP's payload, and on the wire.
_SECONDS_A_MESSAGE = 0.004  # The server's work on the HTTP of one message and its reply.
_PACKETS_A_MESSAGE = 8  # A poll, a reply and their answers, each as a header and a body.
_DELAYED_ACK = 0.2  # Seconds.
_LINUX_TCP = Path("/proc/sys/net/ipv4/tcp_congestion_control")


def own_tcp() -> str:
    return "bbr" if _LINUX_TCP.exists() and _LINUX_TCP.read_text().startswith("bbr") else "cubic"


@dataclass(frozen=True)
class Link:
    bandwidth: float  # Mbit/s each way, which all the sites share.
    latency: float  # Milliseconds there and back.
    loss: float  # Percent of packets.
    tcp: str  # The congestion control.

    def __post_init__(self) -> None:
        if not (self.bandwidth > 0 and 0 <= self.latency < math.inf and 0 <= self.loss < 100):
            raise ConfigError(
                "The bandwidth must be above 0, the latency 0 or more, and the loss from 0 to 100."
            )
        if self.tcp not in ("bbr", "cubic"):
            raise ConfigError(f'tcp is "{self.tcp}", but it must be "bbr" or "cubic".')

    def seconds(self, cost: Cost, sites: int) -> float:
        """For one round, from its cost over all of its sites."""
        round_trip, loss = self.latency / 1000, self.loss / 100
        # If any site loses the last packet of a request, all wait until TCP probes for it.
        stall = (1 - (1 - loss) ** (_PACKETS_A_MESSAGE * sites)) * (2 * round_trip + _DELAYED_ACK)
        message = round_trip + stall + sites * _SECONDS_A_MESSAGE
        rate = self.bandwidth * 1e6 / 8 * _SEGMENT / _PACKET / sites
        if self.tcp == "cubic" and loss and round_trip:
            # It slows down at every loss: Mathis and others (1997), with delayed acknowledgements.
            rate = min(rate, _SEGMENT / round_trip * math.sqrt(0.75 / loss))
        seconds = cost["exchanges"] / sites * message
        for size in (cost["up"] / sites, cost["down"] / sites):
            # Each further chunk is a request, and a large transfer takes a while to get going.
            seconds += size / rate + round_trip * (size // CHUNK + 2 * (size > SMALL_REPLY))
        return seconds
