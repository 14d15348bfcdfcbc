"""Stock FedAvg, in plaintext or with SecAgg+. It notes when each round ends, and the accuracy."""

import json
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server import strategy as legacy
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import ServerApp, strategy

app = ServerApp()


@app.main()
def main(grid, context):
    folder, ends = Path(context.run_config["folder"]), []

    class ScoringOnce:
        """Scoring after every round would cost each node another process a round."""

        def configure_evaluate(self, server_round, *arguments, **options):
            ends.append(time.time())
            if server_round < context.run_config["rounds"]:
                return []
            return super().configure_evaluate(server_round, *arguments, **options)

    train = secagg_plus if context.run_config["secagg"] else plaintext
    accuracy = train(grid, context, list(np.load(folder / "start.npz").values()), ScoringOnce)
    (folder / "flower.json").write_text(json.dumps({"ends": ends, "accuracy": accuracy}))


def plaintext(grid, context, weights, mixin):
    class FedAvg(mixin, strategy.FedAvg):
        pass

    rounds, sites = context.run_config["rounds"], context.run_config["sites"]
    fedavg = FedAvg(min_train_nodes=sites, min_available_nodes=sites)
    result = fedavg.start(grid, ArrayRecord(weights), rounds)
    return result.evaluate_metrics_clientapp[rounds]["accuracy"]


def secagg_plus(grid, context, weights, mixin):
    """Flower has SecAgg+ in its legacy API only."""

    class FedAvg(mixin, legacy.FedAvg):
        pass

    rounds, sites = context.run_config["rounds"], context.run_config["sites"]
    fedavg = FedAvg(
        min_fit_clients=sites,
        min_available_clients=sites,
        initial_parameters=ndarrays_to_parameters(weights),
        evaluate_metrics_aggregation_fn=pooled_accuracy,
    )
    context = LegacyContext(context, ServerConfig(rounds), fedavg)
    DefaultWorkflow(SecAggPlusWorkflow(num_shares=3, reconstruction_threshold=2))(grid, context)
    [(_, accuracy)] = context.history.metrics_distributed["accuracy"]
    return accuracy


def pooled_accuracy(scores):
    rows, accuracies = zip(*((rows, each["accuracy"]) for rows, each in scores), strict=True)
    return {"accuracy": float(np.average(accuracies, weights=rows))}
