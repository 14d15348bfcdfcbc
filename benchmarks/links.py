"""Hosts in network namespaces, joined by a slow and lossy link. It needs Linux, and root.

Not every kernel has netem, so a process carries the IP packets between TUN devices. The hosts' TCP
is the kernel's own, and sees real delay and loss.
"""

import fcntl
import heapq
import os
import random
import select
import socket
import socketserver
import struct
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

MBITS, ROUND_TRIP, LOSS = 20, 0.1, 0.01  # Of the server's link, each way.
QUEUE_SECONDS = 0.1
HOSTS = ["server", "proxy", "north", "south", "east", "west"]
ADDRESSES = {name: f"10.77.0.{number}" for number, name in enumerate(HOSTS, 1)}
BEHIND_THE_PROXY, PROXY_PORT = "west", 3128

_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


@contextmanager
def network(congestion):
    """Yields, for each host, the words that run a command there."""
    prefix = f"sealfed{os.getpid()}"
    inside = {name: ["ip", "netns", "exec", f"{prefix}-{name}"] for name in HOSTS}
    with ExitStack() as stack:
        for name in HOSTS:
            ip("netns", "add", f"{prefix}-{name}")
            stack.callback(ip, "netns", "delete", f"{prefix}-{name}")
        for name, job in (("server", "route"), ("proxy", "proxy")):
            command = [*inside[name], sys.executable, __file__, job, prefix, congestion]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            if not process.stdout.readline():
                sys.exit("The network could not be set up.")
        yield inside


def ip(*words):
    subprocess.run(["ip", *words], check=True)


def device(name, prefix, congestion):
    tun, space = os.open("/dev/net/tun", os.O_RDWR), f"{prefix}-{name}"
    fcntl.ioctl(tun, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TUN_WITHOUT_HEADER))
    ip("link", "set", "dev", name, "netns", space)
    ip("-n", space, "address", "add", f"{ADDRESSES[name]}/24", "dev", name)
    ip("-n", space, "link", "set", "dev", name, "up", "txqueuelen", "5000")
    ip("-n", space, "route", "replace", "10.77.0.0/24", "dev", name, "congctl", congestion)
    return tun


def route(prefix, congestion):
    devices = {name: device(name, prefix, congestion) for name in HOSTS}
    sources = {tun: name for name, tun in devices.items()}
    targets = {socket.inet_aton(address): name for name, address in ADDRESSES.items()}
    in_flight, busy_until, chance = [], {True: 0.0, False: 0.0}, random.Random(0)
    print("ready", flush=True)
    while True:
        wait = max(0, in_flight[0][0] - time.monotonic()) if in_flight else None
        for tun in select.select(list(sources), [], [], wait)[0]:
            packet, now = os.read(tun, 2**16), time.monotonic()
            ends = sources[tun], targets.get(packet[16:20])
            if None in ends or set(ends) == {"server", BEHIND_THE_PROXY}:
                continue
            if "server" in ends:
                up = ends[1] == "server"
                if chance.random() < LOSS or busy_until[up] - now > QUEUE_SECONDS:
                    continue
                busy_until[up] = max(now, busy_until[up]) + len(packet) * 8e-6 / MBITS
                now = busy_until[up] + ROUND_TRIP / 2
            heapq.heappush(in_flight, (now, devices[ends[1]], packet))
        while in_flight and in_flight[0][0] <= time.monotonic():
            os.write(*heapq.heappop(in_flight)[1:])


class Tunnel(socketserver.StreamRequestHandler):
    """An HTTP proxy that knows only CONNECT, and only to the server."""

    disable_nagle_algorithm = True

    def handle(self):
        port = int(self.rfile.readline().split()[1].rpartition(b":")[2])
        while self.rfile.readline().strip():
            pass
        with suppress(OSError), socket.create_connection((ADDRESSES["server"], port)) as server:
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {server: self.connection, self.connection: server}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(2**16):
                other[ready].sendall(data)


def proxy(prefix, congestion):
    with socketserver.ThreadingTCPServer((ADDRESSES["proxy"], PROXY_PORT), Tunnel) as server:
        print("ready", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    {"route": route, "proxy": proxy}[sys.argv[1]](*sys.argv[2:])
