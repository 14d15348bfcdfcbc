"""A round of Flower's FedAvg with and without the add-on, with four nodes in this process."""

import logging
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import sealfed.flower

# isort: split
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.serverapp.strategy import FedAvg
from flwr.supercore.task_identity import TaskIdentity

ROUNDS = 3


class Grid:
    def __init__(self, app, key):
        self.app, settings = app, {"sealfed-key": str(key)}
        self.nodes = {n: Context(1, n, settings, RecordDict(), {}) for n in range(2, 6)}
        app.train()(train)
        app.evaluate()(evaluate)

    def get_node_ids(self):
        return list(self.nodes)

    def send_and_receive(self, messages, timeout=None):
        return [carried(self.app(carried(m), self.nodes[m.metadata.dst_node_id])) for m in messages]


def carried(message):
    return message_from_proto(message_to_proto(message))


def train(message, context):
    [weights] = message.content["arrays"].to_numpy_ndarrays()
    change = np.random.default_rng().standard_normal(len(weights), np.float32)
    content = {
        "arrays": ArrayRecord([weights + change]),
        "metrics": MetricRecord({"num-examples": 9}),
    }
    return Message(RecordDict(content), reply_to=message)


def evaluate(message, context):
    [weights] = message.content["arrays"].to_numpy_ndarrays()
    metrics = MetricRecord({"num-examples": 9, "mean": float(weights.mean())})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


def clocks():
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return np.array([time.perf_counter(), sum(sum(p.cpu_times()[:2]) for p in processes)])


def seconds(strategy, grid, values):
    """Of the clock and of the CPU, for one round."""
    started = clocks()
    strategy.start(grid, ArrayRecord([np.zeros(values, np.float32)]), ROUNDS)
    return (clocks() - started) / ROUNDS


if __name__ == "__main__":
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
    logging.disable(logging.WARNING)
    print("| Values | Evaluates | Stock, s | Encrypted, s | Stock, CPU s | Encrypted, CPU s |")
    print("|--:|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as place:
        (key := Path(place, "key")).write_bytes(sealfed.SecretKey.generate().to_bytes())
        for values, share in ((20_000, 0), (5_000_000, 0), (5_000_000, 1)):
            stock = seconds(FedAvg(fraction_evaluate=share), Grid(ClientApp(), key), values)
            wrapped = sealfed.flower.Encrypted(FedAvg(fraction_evaluate=share))
            hidden = seconds(wrapped, Grid(sealfed.flower.ClientApp(), key), values)
            cells = " | ".join(f"{a:.3g} | {b:.3g}" for a, b in zip(stock, hidden, strict=True))
            print(f"| {values:,} | {'yes' if share else 'no'} | {cells} |", flush=True)
