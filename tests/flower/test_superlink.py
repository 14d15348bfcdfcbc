"""The add-on on a stock SuperLink and two SuperNodes, on loopback."""

import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

PROJECT = """
[project]
name = "two-nodes"
version = "1.0.0"
description = "A test"
dependencies = []
[tool.flwr.app]
publisher = "sealfed"
components = {serverapp = "two_nodes:server", clientapp = "two_nodes:client"}
"""
APP = """
import sealfed.flower
import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

client = sealfed.flower.ClientApp()
server = ServerApp()

@client.train()
def train(message, context):
    [weights], number = message.content["arrays"].to_numpy_ndarrays(), context.node_config["number"]
    metrics = MetricRecord({"num-examples": number, "private-score": 0.5})
    content = RecordDict({"arrays": ArrayRecord([weights + number]), "metrics": metrics})
    return Message(content, reply_to=message)

@client.evaluate()
def evaluate(message, context):
    first = float(message.content["arrays"].to_numpy_ndarrays()[0][0])
    return Message(RecordDict({"metrics": MetricRecord({"first": first})}), reply_to=message)

@server.main()
def main(grid, context):
    strategy = sealfed.flower.Encrypted(FedAvg())
    strategy.start(grid, ArrayRecord([np.arange(20_000, dtype=np.float32) / 1000]), 1)
"""


def free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def end(process):
    """With the helpers that it has started."""
    family = [process, *process.children(recursive=True)] if process.poll() is None else []
    for each in family:
        with suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()


@pytest.fixture
def start(tmp_path):
    """Starts one of Flower's programs, with a home and a log of its own."""
    programs = Path(sys.executable).parent
    environment = os.environ | {
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    }
    with ExitStack() as stack:

        def started(name, program, *arguments):
            process = psutil.Popen(
                [str(programs / program), *map(str, arguments)],
                env=environment | {"FLWR_HOME": str(tmp_path / name)},
                cwd=tmp_path,
                stdout=stack.enter_context((tmp_path / f"{name}.log").open("w")),
                stderr=subprocess.STDOUT,
            )
            stack.callback(end, process)
            return process

        yield started


def wait_for(port, process):
    for _ in range(600):
        assert process.poll() is None
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.2)
    pytest.fail("The SuperLink did not start.")


def test_stock_supernodes_end_with_the_weighted_mean(tmp_path, key, start):
    port, *node_ports = free_ports(3)
    address, local = f"127.0.0.1:{port}", ["--insecure", "--host", "127.0.0.1", "--port"]
    for name, text in {
        "app/pyproject.toml": PROJECT,
        "app/two_nodes.py": APP,
        "user/config.toml": f'[superlink.here]\naddress = "{address}"\ninsecure = true\n',
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "key").write_bytes(key.to_bytes())

    wait_for(port, start("link", "flower-superlink", *local, port))
    for n, own in zip((1, 3), node_ports, strict=True):
        paths = f"sealfed-key='{tmp_path / 'key'}' sealfed-out='{tmp_path / f'model{n}'}'"
        options = ["--superlink", address, "--node-config", f"number={n} {paths}"]
        start(f"node{n}", "flower-supernode", *local, own, *options)
    start("user", "flwr", "run", "app", "here", "--stream").wait(400)

    logs = {file.stem: file.read_text() for file in tmp_path.glob("*.log")}
    assert "2 of 2 nodes have saved the final model" in logs["user"], "\n".join(logs.values())
    for n in (1, 3):
        expected = np.arange(20_000) / 1000 + (1 * 1 + 3 * 3) / 4
        np.testing.assert_allclose(load_file(tmp_path / f"model{n}")["0"], expected, atol=1e-5)
        assert "private-score" in logs[f"node{n}"]
        assert "Metrics of evaluate" in logs[f"node{n}"]
    assert "private-score" not in logs["user"] + logs["link"]
