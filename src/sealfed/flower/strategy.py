"""The server's side: a stock strategy still picks the nodes, and the sums are made here."""

import logging
import secrets
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, FedProx, Result, Strategy

from sealfed.base import wire
from sealfed.base.errors import ConfigError, FederationError
from sealfed.flower import records
from sealfed.protection.ckks.adder import add

log = logging.getLogger("flwr")


class Encrypted(Strategy):
    """Wraps FedAvg or FedProx. The server never holds the model, apart from its first weights.

    Args:
        strategy: Flower's own FedAvg or FedProx, which still samples and configures the nodes.
        min_sites: The fewest nodes in a sum: by default 3, or 2 until a third has connected.

    Raises:
        ConfigError: The strategy is one that needs to read the weights on the server, or is of
            Flower's legacy API.
    """

    def __init__(self, strategy: Strategy, *, min_sites: int | None = None) -> None:
        if min_sites is not None and min_sites < 2:
            raise ConfigError(f"min_sites is {min_sites}, but it should be at least 2.")
        if type(strategy) not in (FedAvg, FedProx) or not isinstance(strategy, FedAvg):
            raise ConfigError(_refusal(strategy))
        self._inner, self._is_default, self._has_warned = strategy, min_sites is None, False
        self._require(min_sites or 2)

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Any = None,
    ) -> Result:
        if evaluate_fn is not None:
            raise ConfigError("evaluate_fn needs the weights on the server. Evaluate at the nodes.")
        self._grid, self._timeout = grid, timeout
        self._holders: set[int] = set()  # Nodes that have decrypted the current model.
        result = super().start(
            grid, initial_arrays, num_rounds, timeout, train_config, evaluate_config
        )
        if not records.is_packed(result.arrays):
            raise FederationError(
                f"No round had {self._least} nodes' encrypted updates. Each node needs "
                "sealfed.flower.ClientApp and the key; their logs say what went wrong."
            )
        nodes = list(grid.get_node_ids())
        holders = [node for node in nodes if node in self._holders]
        saved = self._ask(holders, records.FINAL, {"arrays": _id_only(result.arrays)})
        others = [node for node in nodes if node not in saved]
        saved |= self._ask(others, records.FINAL, {"arrays": result.arrays})
        log.info("%d of %d nodes have saved the final model.", len(saved), len(nodes))
        result.arrays = _Sealed(dict(result.arrays))
        return result

    def summary(self) -> None:
        self._inner.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._topic = secrets.token_hex(16)
        messages = self._inner.configure_train(server_round, arrays, config, grid)
        # The nodes are counted only now, since the stock strategy waits for them to connect.
        if self._is_default and self._least == 2 and len(list(grid.get_node_ids())) > 2:
            self._require(3)
            messages = self._inner.configure_train(server_round, arrays, config, grid)
        marked = self._marked(messages)
        self._holders.clear()
        return marked

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._marked(self._inner.configure_evaluate(server_round, arrays, config, grid))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        contents = _contents(replies)
        first = {node: content.array_records["ranges"] for node, content in contents.items()}
        uploads = _uploads(first)
        while len(uploads) >= self._least:
            ranges = add(uploads.values())
            if len(uploads := _uploads(self._send_total(uploads, ranges))) < self._least:
                break
            if len(uploads) == 2 and not self._has_warned:
                log.warning("In a sum of two nodes, each can work out the other's update.")
                self._has_warned = True
            # One node is enough to tell whether the mean is precise. If not, all start again.
            total, waiting = add(list(uploads.values())), list(uploads)
            checked: dict[int, ArrayRecord] = {}
            while waiting and not checked:
                checked = self._send_total([waiting.pop(0)], total)
            for node, reply in checked.items():
                if "digits" in reply:
                    parts = {"forms": first[node]["forms"].data, "digits": reply["digits"].data}
                    mean = records.packed(**parts, ranges=ranges, total=total)
                    self._holders = {node}
                    return mean, _mean(contents.values())
            uploads = _uploads(checked | self._send_total(waiting, total))
        log.warning(
            "Fewer than %d nodes saw the round through, so the model stays as it was.", self._least
        )
        return None, None

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        contents = _contents(replies)
        self._holders.update(contents)
        return _mean(contents.values())

    def _require(self, nodes: int) -> None:
        self._least = nodes
        self._inner.min_train_nodes = max(self._inner.min_train_nodes, nodes)

    def _marked(self, messages: Iterable[Message]) -> list[Message]:
        marked = list(messages)
        for message in marked:
            message.metadata.message_type += f".{records.ACTION}"
            message.content["sealfed"] = ConfigRecord({"topic": self._topic})
            # A holder that has lost the model abstains, and is sent all of it the next time.
            if (node := message.metadata.dst_node_id) in self._holders:
                self._holders.remove(node)
                message.content = _without_total(message.content)
        return marked

    def _send_total(self, nodes: Iterable[int], total: bytes) -> dict[int, ArrayRecord]:
        replies = self._ask(nodes, records.UPLOAD, {"sum": records.packed(total=total)})
        return {node: reply.array_records["sum"] for node, reply in replies.items()}

    def _ask(
        self, nodes: Iterable[int], kind: str, content: dict[str, Any]
    ) -> dict[int, RecordDict]:
        messages = [Message(RecordDict(content), node, kind) for node in nodes]
        if not messages:
            return {}
        return _contents(self._grid.send_and_receive(messages, timeout=self._timeout))


class _Sealed(ArrayRecord):
    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise ConfigError(
            "The server holds the model only as ciphertext, so it cannot save it. "
            "Each node has saved the final model."
        )

    to_torch_state_dict = to_numpy_ndarrays = _refuse


def _refusal(strategy: object) -> str:
    if isinstance(strategy, type):
        return f"Encrypted takes a strategy, not its class: write {strategy.__name__}(...)."
    name = f"{type(strategy).__module__}.{type(strategy).__name__}"
    if any(kind.__module__.startswith("flwr.server.strategy") for kind in type(strategy).__mro__):
        return (
            f"{name} belongs to Flower's legacy API, and the add-on needs the Message API. Use the "
            "FedAvg or FedProx in flwr.serverapp.strategy, and give the ClientApp an "
            "@app.train() handler in place of client_fn."
        )
    return (
        f"{name} may need to read the weights on the server. Only FedAvg and FedProx of "
        "flwr.serverapp.strategy can be encrypted, and no subclass of them."
    )


def _without_total(content: RecordDict) -> RecordDict:
    """A copy, since the messages of a round share their content."""
    copy = RecordDict(dict(content))
    for name, record in content.array_records.items():
        if records.is_packed(record):
            copy[name] = _id_only(record)
    return copy


def _id_only(model: ArrayRecord) -> ArrayRecord:
    return records.packed(id=wire.id_of(model["total"].data).encode())


def _uploads(replies: dict[int, ArrayRecord]) -> dict[int, bytes]:
    return {node: record["upload"].data for node, record in replies.items()}


def _contents(replies: Iterable[Message]) -> dict[int, RecordDict]:
    return {reply.metadata.src_node_id: reply.content for reply in replies if not reply.has_error()}


def _mean(contents: Iterable[RecordDict]) -> MetricRecord | None:
    """Of the metrics that the nodes chose to reveal. Weights are hidden, so all count alike."""
    shown: list[Any] = [content.metric_records["metrics"] for content in contents]
    names = sorted({name for record in shown for name in record})
    means = {
        name: np.mean([r[name] for r in shown if name in r], axis=0).tolist() for name in names
    }
    return MetricRecord(means) if means else None
