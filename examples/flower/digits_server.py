"""Two rounds of FedAvg, in which the server sees no update."""

import numpy as np
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

import sealfed.flower

app = ServerApp()


@app.main()
def main(grid, context):
    strategy = sealfed.flower.Encrypted(FedAvg(min_available_nodes=3))  # Was: FedAvg(...)
    strategy.start(grid, ArrayRecord([np.zeros((64, 10))]), num_rounds=2)
