"""The add-on, with Flower's own strategies and messages on a grid in this process."""

from operator import attrgetter

import numpy as np
import pytest
from safetensors.numpy import load_file

# isort: split
import flwr.clientapp
import flwr.server.strategy
from flwr.app import Array, ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.serverapp.strategy import FedAdam, FedAvg, FedMedian, FedProx
from flwr.supercore.task_identity import TaskIdentity

from sealfed import ConfigError, FederationError
from sealfed.flower import ClientApp, Encrypted
from sealfed.protection.encoding.coder import Coder

MARKER = 0.123456789
START = {"w": np.zeros(3000, np.float32), "count": np.array(0)}


class Grid:
    """Messages go through protobuf, and an exception becomes a reply, as on a SuperNode."""

    def __init__(self, app, folder, lost=lambda message: False):
        self.app, self.lost, self.seen = app, lost, b""
        settings = {"sealfed-key": str(folder / "key")}
        self.nodes = {
            n: Context(1, n, settings | {"sealfed-out": str(folder / str(n))}, RecordDict(), {})
            for n in (2, 3, 4)
        }

    def get_node_ids(self):
        return list(self.nodes)

    def send_and_receive(self, messages, timeout=None):
        replies = []
        for message in (message_from_proto(message_to_proto(m)) for m in messages):
            if not self.lost(message):
                try:
                    reply = self.app(message, self.nodes[message.metadata.dst_node_id])
                except Exception as error:
                    reply = Message(Error(0, str(error)), reply_to=message)
                self.seen += message_to_proto(reply).SerializeToString()
                replies.append(reply)
        return replies


def with_handlers(app, fails=()):
    @app.train()
    def train(message, context):
        node, arrays = context.node_id, message.content["arrays"]
        if node in fails:
            raise ValueError("patient 4711")
        step = node * message.content["config"].get("proximal-mu", 1.0)
        new = {
            "w": arrays["w"].numpy() + np.float32(step),
            "count": np.asarray(arrays["count"].numpy() + 7),
        }
        metrics = MetricRecord({"num-examples": 10**node, "loss": MARKER})
        return Message(RecordDict({"arrays": record(new), "metrics": metrics}), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        first = float(message.content["arrays"]["w"].numpy()[0])
        message.content["arrays"].clear()
        metrics = MetricRecord({"num-examples": 1, "first": first, "loss": MARKER})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return app


def record(arrays):
    return ArrayRecord({name: Array(array) for name, array in arrays.items()})


@pytest.fixture(autouse=True)
def identity(tmp_path, key, monkeypatch):
    (tmp_path / "key").write_bytes(key.to_bytes())
    for name in ("task_id", "run_id", "node_id"):
        setattr(TaskIdentity, name, 1)


@pytest.mark.parametrize("strategy", [FedAvg, lambda: FedProx(proximal_mu=0.5)])
def test_the_nodes_end_with_what_the_stock_strategy_finds(tmp_path, strategy):
    stock = strategy().start(
        Grid(with_handlers(flwr.clientapp.ClientApp()), tmp_path), record(START)
    )
    grid = Grid(with_handlers(ClientApp(reveal=["first"])), tmp_path)
    result = Encrypted(strategy()).start(grid, record(START))
    expected = stock.arrays["w"].numpy()
    for node in "234":
        final = load_file(tmp_path / node)
        np.testing.assert_allclose(final["w"], expected, rtol=2e-6)
        assert (final["count"], final["count"].dtype) == (21, np.int64)
    assert result.evaluate_metrics_clientapp[3] == {"first": pytest.approx(expected[0])}
    assert np.float64(MARKER).tobytes() not in grid.seen
    assert b"num-examples" not in grid.seen
    with pytest.raises(ConfigError, match="Each node has saved"):
        result.arrays.to_torch_state_dict()


def test_a_node_decrypts_each_model_once(tmp_path, monkeypatch):
    decode, calls = Coder.decode, []
    monkeypatch.setattr(Coder, "decode", lambda *given: calls.append(1) or decode(*given))
    Encrypted(FedAvg()).start(Grid(with_handlers(ClientApp()), tmp_path), record(START), 2)
    assert len(calls) == 3 * 2


def test_a_node_gets_each_model_once_and_again_if_it_has_lost_it(tmp_path):
    sent, destination = [], attrgetter("metadata.dst_node_id")

    def watch(message):
        if message.metadata.dst_node_id == 4 and "query" not in message.metadata.message_type:
            sent.append(set(message.content["arrays"]) & {"total", "id"})
            if len(sent) == 3:
                grid.nodes[4].state = RecordDict()

    grid = Grid(with_handlers(ClientApp()), tmp_path, watch)
    # The first node to reply checks the mean, and so holds the model sooner than the others.
    send = grid.send_and_receive
    grid.send_and_receive = lambda messages, timeout: send(sorted(messages, key=destination))
    Encrypted(FedAvg(), min_sites=2).start(grid, record(START), 3)
    assert sent == [set(), {"total"}, {"id"}, {"total"}, {"id"}, {"total"}]
    expected = 2 * 43_200 / 11_100 + 3200 / 1100
    np.testing.assert_allclose(load_file(tmp_path / "4")["w"], expected, rtol=2e-6)


def test_the_final_model_is_sent_again_only_to_a_node_that_has_lost_it(tmp_path):
    got_total = []

    def watch(message):
        if "final" in message.metadata.message_type:
            grid.nodes[4].state = RecordDict()
            if "total" in message.content["arrays"]:
                got_total.append(message.metadata.dst_node_id)

    grid = Grid(with_handlers(ClientApp()), tmp_path, watch)
    Encrypted(FedAvg()).start(grid, record(START), 1)
    assert got_total == [4]
    for node in "234":
        np.testing.assert_allclose(load_file(tmp_path / node)["w"], 43_200 / 11_100, rtol=1e-6)


def test_a_heavy_node_that_leaves_or_fails_is_in_no_mean(tmp_path):
    def gone(message):
        return message.metadata.dst_node_id == 4 and "upload" in message.metadata.message_type

    for grid in (
        Grid(with_handlers(ClientApp()), tmp_path, gone),
        Grid(with_handlers(ClientApp(), [4]), tmp_path),
    ):
        Encrypted(FedAvg(), min_sites=2).start(grid, record(START), 1)
        np.testing.assert_allclose(load_file(tmp_path / "4")["w"], (200 + 3000) / 1100, rtol=1e-6)
        assert b"patient" not in grid.seen


def test_a_sum_needs_three_nodes_wherever_there_are_three(tmp_path):
    with pytest.raises(FederationError, match="No round had 3 nodes"):
        Encrypted(FedAvg()).start(Grid(with_handlers(ClientApp(), [4]), tmp_path), record(START), 1)
    grid = Grid(with_handlers(ClientApp()), tmp_path)
    Encrypted(FedAvg(fraction_train=0.5)).start(grid, record(START), 1)
    np.testing.assert_allclose(load_file(tmp_path / "2")["w"], 43_200 / 11_100, rtol=1e-6)
    del grid.nodes[4]
    Encrypted(FedAvg()).start(grid, record(START), 1)
    np.testing.assert_allclose(load_file(tmp_path / "2")["w"], 3200 / 1100, rtol=1e-6)


def test_with_only_one_side_changed_no_update_is_sent(tmp_path):
    wrapped = Grid(with_handlers(ClientApp()), tmp_path)
    assert not FedAvg().start(wrapped, record(START), 1).arrays
    stock = Grid(with_handlers(flwr.clientapp.ClientApp()), tmp_path)
    keyless = Grid(with_handlers(ClientApp()), tmp_path / "elsewhere")
    lonely = Grid(with_handlers(ClientApp(), [3, 4]), tmp_path)
    for grid in (stock, keyless, lonely):
        with pytest.raises(FederationError, match="No round had 3 nodes"):
            Encrypted(FedAvg()).start(grid, record(START), 1)
    assert max(len(grid.seen) for grid in (wrapped, stock, keyless)) < START["w"].nbytes


def test_what_needs_plaintext_is_refused_at_the_start(tmp_path):
    for strategy in (FedAdam(), FedMedian(), type("Mine", (FedAvg,), {})()):
        with pytest.raises(ConfigError, match="Only FedAvg and FedProx"):
            Encrypted(strategy)
    with pytest.raises(ConfigError, match=r"legacy API.*in flwr\.serverapp\.strategy"):
        Encrypted(flwr.server.strategy.FedAvg())
    with pytest.raises(ConfigError, match="not its class"):
        Encrypted(FedAvg)
    with pytest.raises(ConfigError, match="evaluate_fn"):
        Encrypted(FedAvg()).start(None, record(START), evaluate_fn=print)
