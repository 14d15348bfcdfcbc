"""Ports on loopback for the benchmarks' servers."""

import socket
from contextlib import ExitStack


def free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]
