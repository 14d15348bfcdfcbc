"""Each node fits a softmax classifier to its third of scikit-learn's digits."""

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from scipy.special import softmax
from sklearn.datasets import load_digits

import sealfed.flower

app = sealfed.flower.ClientApp(reveal=["accuracy"])  # Was: app = ClientApp()


def own_rows(context):
    inputs, labels = load_digits(return_X_y=True)
    rows = slice(context.node_config["partition-id"], None, 3)
    return inputs[rows] / 16, labels[rows]


@app.train()
def train(message, context):
    [weights] = message.content["arrays"].to_numpy_ndarrays()
    inputs, labels = (part[100:] for part in own_rows(context))
    for _ in range(50):
        errors = softmax(inputs @ weights, axis=1) - np.eye(10)[labels]
        weights = weights - inputs.T @ errors / len(labels)
    metrics = MetricRecord({"num-examples": len(labels)})
    return Message(
        RecordDict({"arrays": ArrayRecord([weights]), "metrics": metrics}), reply_to=message
    )


@app.evaluate()
def evaluate(message, context):
    [weights] = message.content["arrays"].to_numpy_ndarrays()
    inputs, labels = (part[:100] for part in own_rows(context))
    accuracy = float(((inputs @ weights).argmax(1) == labels).mean())
    metrics = MetricRecord({"num-examples": len(labels), "accuracy": accuracy})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
