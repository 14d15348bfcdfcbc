"""A round of Flower's FedAvg with and without the add-on, with four nodes in this process.

A round is training and evaluation, with every message serialised. A figure is the best of three
runs of three rounds. The nodes take turns, and each has every core.
"""

import logging
import tempfile
from pathlib import Path

import numpy as np
from clocks import seconds

import sealfed.flower
from sealfed.base import parallel

# isort: split
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.serverapp.strategy import FedAvg
from flwr.supercore.task_identity import TaskIdentity

ROUNDS, TURNS = 3, 3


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


def a_round(strategy, grid, values):
    start = ArrayRecord([np.zeros(values, np.float32)])
    return seconds(strategy.start, grid, start, ROUNDS) / ROUNDS


def both(key, values):
    stock = a_round(FedAvg(), Grid(ClientApp(), key), values)
    wrapped = sealfed.flower.Encrypted(FedAvg())
    return stock, a_round(wrapped, Grid(sealfed.flower.ClientApp(), key), values)


if __name__ == "__main__":
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
    logging.disable(logging.WARNING)
    print(f"Cores: {parallel.count()}\n")
    print("| Values | Stock, s | Encrypted, s | Ratio | Stock, CPU s | Encrypted, CPU s |")
    print("|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as place:
        (key := Path(place, "key")).write_bytes(sealfed.SecretKey.generate().to_bytes())
        for values in (20_000, 5_000_000):
            clock, cpu = np.min([both(key, values) for _ in range(TURNS)], axis=0).T
            cells = (f"{each:.3g}" for each in (*clock, clock[1] / clock[0], *cpu))
            print(f"| {values:,} | {' | '.join(cells)} |", flush=True)
