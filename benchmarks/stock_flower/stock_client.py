"""A node of stock Flower. It runs in a new process for each message, so torch is imported late."""

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp

plaintext = ClientApp()


@plaintext.train()
def train(message, context):
    weights, rows, _ = Client(context).fit(message.content["arrays"].to_numpy_ndarrays(), {})
    content = {"arrays": ArrayRecord(weights), "metrics": MetricRecord({"num-examples": rows})}
    return Message(RecordDict(content), reply_to=message)


@plaintext.evaluate()
def evaluate(message, context):
    _, rows, scores = Client(context).evaluate(message.content["arrays"].to_numpy_ndarrays(), {})
    metrics = MetricRecord(scores | {"num-examples": rows})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


class Client(NumPyClient):
    def __init__(self, context):
        self.settings, self.data = context.run_config, context.node_config["data"]

    def fit(self, parameters, config):
        import stock_task

        batch_size, lr = self.settings["batch-size"], self.settings["lr"]
        return *stock_task.train(parameters, self.data, batch_size, lr), {}

    def evaluate(self, parameters, config):
        import stock_task

        accuracy, rows = stock_task.score(parameters, self.data)
        return 1 - accuracy, rows, {"accuracy": accuracy}


secagg_plus = ClientApp(lambda context: Client(context).to_client(), mods=[secaggplus_mod])
