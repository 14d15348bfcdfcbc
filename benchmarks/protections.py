"""`secagg` and `ckks` through the whole protocol, beside stock TenSEAL and Flower's SecAgg+.

    python benchmarks/protections.py [rounds] [members] [lora]

A round is the roll call, four uploads, the server's sum and four decryptions, with no training.
It is timed on one core, after a first round. Each figure is the best of up to seven, taken in turn.
"""

import argparse
import logging
import os
import time
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
from round import WEIGHTS, Stock
from threadpoolctl import threadpool_limits

import sealfed
from sealfed.base.timing import Timer
from sealfed.protocol.coordinator import Coordinator
from sealfed.protocol.identity import Identity, Roster
from sealfed.protocol.membership import Membership
from sealfed.protocol.site import Site

OURS = ("secagg", "ckks")


class Sharing:
    """A site's program that only shares one array."""

    def __init__(self, update, weight):
        self.request = sealfed.share({"w": update}, weight)

    def play(self, stage, number, state):
        if stage == "train":
            self.mean, _ = yield self.request
        return replace(state, schema="{}")


class Federation:
    def __init__(self, protection, updates, weights):
        config = sealfed.Config(rounds=1000, protection={"name": protection})
        identities = [Identity(f"site-{index}") for index in range(len(updates))]
        roster = Roster({each.name: each.public for each in identities})
        self.programs, self.sites, self.round = list(map(Sharing, updates, weights)), {}, 0
        for identity, program in zip(identities, self.programs, strict=True):
            rules, side = Membership(roster, 3, False), config.protection.chosen.site_side
            self.sites[identity.name] = Site(identity, config, rules, side, program, Timer())
        self.sent, self.first_site = Counter(), 0.0
        self.server = Coordinator(config, roster, self.deliver, Timer(), may_change=False)
        self.server.greet(list(self.sites), "run", {})
        self.server.open()
        self()

    def deliver(self, message, names):
        for name in names:
            started = time.process_time()
            reply = self.sites[name].handle(message)
            if name == "site-0":
                self.first_site += time.process_time() - started
                self.sent.update(up=len(reply), down=len(message))
            yield name, reply

    def __call__(self):
        self.round, self.sent, self.first_site = self.round + 1, Counter(), 0.0
        self.server.train(self.round)
        return self.programs[0].mean["w"]


class SecAggPlus:
    """Flower's own workflow and mod, with three shares, and every message serialised."""

    def __init__(self, updates):
        import sealfed.flower  # noqa: F401  It switches Flower's telemetry off.

        # isort: split
        from flwr.client import NumPyClient
        from flwr.client.mod import secaggplus_mod
        from flwr.clientapp import ClientApp
        from flwr.supercore.task_identity import TaskIdentity

        class Client(NumPyClient):
            def __init__(self, index):
                self.index = index

            def fit(self, parameters, config):
                return [updates[self.index]], round(1000 * WEIGHTS[self.index]), {}

        TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
        self.app = ClientApp(lambda node: Client(node.node_id - 2).to_client(), [secaggplus_mod])
        self.start, self.run = [np.zeros_like(updates[0])], argparse.Namespace(run_id=1)

    def get_node_ids(self):
        return list(self.nodes)

    def send_and_receive(self, messages, timeout=None):
        from flwr.common.serde import message_from_proto, message_to_proto

        def carried(message, way):
            sent = message_to_proto(message)
            self.sent[way] += sent.ByteSize() / len(self.nodes)
            return message_from_proto(sent)

        asked = (carried(message, "down") for message in messages)
        return [carried(self.app(m, self.nodes[m.metadata.dst_node_id]), "up") for m in asked]

    def __call__(self):
        from flwr.app import Context, RecordDict
        from flwr.common import ndarrays_to_parameters
        from flwr.server import LegacyContext, ServerConfig
        from flwr.server.strategy import FedAvg
        from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

        self.nodes = {n: Context(1, n, {}, RecordDict(), {}) for n in range(2, 2 + len(WEIGHTS))}
        self.sent, start = Counter(), ndarrays_to_parameters(self.start)
        strategy = FedAvg(fraction_evaluate=0, min_fit_clients=4, initial_parameters=start)
        context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), ServerConfig(1), strategy)
        DefaultWorkflow(SecAggPlusWorkflow(3, 2))(self, context)
        return context.state.array_records["parameters"].to_numpy_ndarrays()[0]


class StockRound:
    def __init__(self, updates):
        self.play = partial(Stock(8192, [28, 26, 28], 26, server_weighs=True), updates)

    def __call__(self):
        self.sent = Counter()
        return self.play(Timer(), self.sent)


def updates_of(sites, values):
    return list(0.05 * np.random.default_rng(values).standard_normal((sites, values), np.float32))


def rounds():
    print("| Values | | Round, ms | TenSEAL ÷ it | SecAgg+ ÷ it | Bytes ÷ float32's | Error |")
    print("|--:|---|--:|--:|--:|--:|--:|")
    for values in (10_000, 200_000, 1_000_000, 5_000_000):
        updates = updates_of(len(WEIGHTS), values)
        exact = np.average(np.array(updates, np.float64), 0, WEIGHTS)
        contenders = {name: Federation(name, updates, WEIGHTS) for name in OURS}
        contenders |= {"TenSEAL": StockRound(updates), "SecAgg+": SecAggPlus(updates)}
        times, errors = {name: [] for name in contenders}, {}
        for _ in range(7):
            for name in (name for name in contenders if sum(times[name]) < 8):
                started = time.process_time()
                mean = contenders[name]()
                times[name].append(time.process_time() - started)
                errors[name] = np.linalg.norm(mean - exact) / np.linalg.norm(exact)
        best = {name: min(each) for name, each in times.items()}
        for name, contender in contenders.items():
            print(
                f"| {values:,} | {name} | {1000 * best[name]:,.1f} "
                f"| {best['TenSEAL'] / best[name]:.1f} | {best['SecAgg+'] / best[name]:.1f} "
                f"| {contender.sent.total() / 8 / values:.2f} | {errors[name]:.2%} |",
                flush=True,
            )


def members(values=200_000):
    print("\n| Members | | A site's round, ms | Its bytes ÷ float32's |\n|--:|---|--:|--:|")
    for sites in (50, 1000):
        # Real updates agree in part. Independent ones would need wider digits with more sites.
        common, *own = updates_of(1 + 10, values)
        updates = [common + own[index % 10] for index in range(10)] * (sites // 10)
        for name in OURS:
            federation, spent = Federation(name, updates, [1] * sites), []
            for _ in range(2):
                federation()
                spent.append(federation.first_site)
            sent = federation.sent.total() / 8 / values
            print(f"| {sites:,} | {name} | {1000 * min(spent):.1f} | {sent:.2f} |", flush=True)


def lora():
    import adapters

    print("\n| LoRA at OpenLLaMA-3B's shape | Up + down, MB |\n|---|--:|")
    model = adapters.stand_in()
    for name in OURS:
        [line] = adapters.one_round(model, {"name": "lora"}, name).rounds
        print(f"| {name} | {(line['bytes_up'] + line['bytes_down']) / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["rounds", "members", "lora"])
    options = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    threadpool_limits(1)  # Idle threads would spin on the one core, and count as CPU time.
    logging.disable(logging.WARNING)
    for part in options.parts:
        {"rounds": rounds, "members": members, "lora": lora}[part]()
