"""The nodes' side. All that a handler returns is stopped here, and only ciphertext goes on."""

import json
import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

import flwr.clientapp
import numpy as np
import safetensors.numpy
from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Context,
    Error,
    Message,
    MetricRecord,
    RecordDict,
)

from sealfed.base import wire
from sealfed.base.errors import ConfigError, MessageError, UpdateError
from sealfed.base.files import write_atomically
from sealfed.flower import records
from sealfed.protection.ckks.key import SecretKey
from sealfed.protection.encoding.coder import MeanSteps
from sealfed.protection.encoding.layout import Layout

log = logging.getLogger("flwr")

# Whole weights travel, so that a node needs no earlier round. That takes wider digits.
_DIGITS = 2
_HELD, _STEPS = "sealfed-arrays", "sealfed-steps"
_MODEL, _MODEL_ID = "sealfed-model", "sealfed-model-id"


class ClientApp(flwr.clientapp.ClientApp):
    """Takes the place of Flower's `ClientApp`, and encrypts what its handlers return.

    The node's config must have `sealfed-key`, the path of the nodes' shared key. The final model
    goes to the path `sealfed-out`, or else beside the key.

    Args:
        mods: As in Flower.
        reveal: The names of metrics that the server may read. All others stay at the node.
        weighted_by_key: The metric that is this node's weight in the mean.
    """

    def __init__(
        self,
        mods: list[Any] | None = None,
        *,
        reveal: Collection[str] = (),
        weighted_by_key: str = "num-examples",
    ) -> None:
        super().__init__(mods=mods)
        self._reveal, self._weight_key = (
            {reveal} if isinstance(reveal, str) else set(reveal),
            weighted_by_key,
        )

    def __call__(self, message: Message, context: Context) -> Message:
        try:
            return Message(self._answer(message, context), reply_to=message)
        except Exception:
            # Flower would send the server the text, which can hold private values.
            log.exception("This node abstains from the round.")
            return Message(Error(0, "The node abstained. Its own log says why."), reply_to=message)

    def _answer(self, message: Message, context: Context) -> RecordDict:
        kind, key_file = message.metadata.message_type, context.node_config.get("sealfed-key")
        if not key_file:
            raise ConfigError("Start this node with --node-config 'sealfed-key=\"PATH\"'.")
        key = SecretKey.from_bytes(Path(str(key_file)).read_bytes())
        if kind == records.UPLOAD:
            return _next_step(key, message, context)
        category, _, action = kind.partition(".")
        if kind != records.FINAL and (action != records.ACTION or category == "query"):
            raise MessageError(
                f'Refused a "{kind}" message. Wrap the strategy in sealfed.flower.Encrypted.'
            )
        content = RecordDict(dict(message.content))
        for name, record in message.content.array_records.items():
            if records.is_packed(record):
                content[name] = _model(key, record, context)
        if kind == records.FINAL:
            default = Path(str(key_file)).with_name(f"model-{context.run_id}.safetensors")
            [final] = content.array_records.values()
            place = Path(str(context.node_config.get("sealfed-out", default)))
            write_atomically(place, safetensors.numpy.save(_arrays(final)))
            log.info("The final model is in %s.", place)
            return RecordDict()

        message.content, message.metadata.message_type = content, category
        try:
            reply = super().__call__(message, context)
        finally:
            message.metadata.message_type = kind
        if reply.has_error():
            raise UpdateError(f"The handler gave an error: {reply.error.reason}")
        metrics = {
            k: v for record in reply.content.metric_records.values() for k, v in record.items()
        }
        log.info("Metrics of %s: %s", category, metrics)
        shown = {name: metrics[name] for name in self._reveal & metrics.keys()}
        answer = RecordDict({"metrics": MetricRecord(shown)})
        if category == "train":
            topic = str(content.config_records["sealfed"]["topic"])
            answer["ranges"] = self._ranges(key, reply.content, metrics, topic, context)
        return answer

    def _ranges(
        self,
        key: SecretKey,
        reply: RecordDict,
        metrics: dict[str, Any],
        topic: str,
        context: Context,
    ) -> ArrayRecord:
        """The trained arrays wait in the node's own state until the ranges are agreed."""
        if len(reply.array_records) != 1 or self._weight_key not in metrics:
            raise UpdateError(
                f'A train reply needs one ArrayRecord and the metric "{self._weight_key}".'
            )
        context.state.pop(_MODEL, None)
        [context.state[_HELD]] = reply.array_records.values()
        arrays, weight = _held(context), float(metrics[self._weight_key])
        context.state[_STEPS] = ConfigRecord({"weight": weight, "digits": _DIGITS, "layout": b""})
        forms = {name: [array.dtype.name, array.shape] for name, array in arrays.items()}
        return records.packed(
            upload=key.encrypt_ranges(arrays, weight, topic=topic), forms=json.dumps(forms).encode()
        )


def _next_step(key: SecretKey, message: Message, context: Context) -> RecordDict:
    """Take a total, and give the next upload or, if that was the mean, the digits that it has."""
    stored, total = context.state.config_records[_STEPS], message.content.array_records["sum"]
    state: dict[str, Any] = dict(stored)
    layout = Layout.from_bytes(state["layout"]) if state["layout"] else None
    steps = MeanSteps(key.coder, _held(context), state["weight"], (), state["digits"], layout)
    if (decoded := steps.receive(data := total["total"].data)) is not None:
        _keep(decoded.mean, wire.id_of(data), context)
        return RecordDict({"sum": records.packed(digits=bytes([steps.digits]))})
    stored["digits"] = steps.digits
    stored["layout"] = steps.layout.to_bytes() if steps.layout else b""
    return RecordDict({"sum": records.packed(upload=steps.upload(wire.id_of(data)))})


def _model(key: SecretKey, sealed: ArrayRecord, context: Context) -> ArrayRecord:
    """A node decrypts each total once, although it may check it, evaluate it and train on it."""
    total_id = sealed["id"].data.decode() if "id" in sealed else wire.id_of(sealed["total"].data)
    if _MODEL not in context.state or context.state[_MODEL_ID]["total"] != total_id:
        if "total" not in sealed:
            raise MessageError("This node has lost the model. The server will send it again.")
        _keep(_decrypted(key, sealed), total_id, context)
    # A handler may change the record that it is given.
    kept = context.state.array_records[_MODEL]
    return ArrayRecord({name: Array(a.dtype, a.shape, a.stype, a.data) for name, a in kept.items()})


def _keep(model: dict[str, Any], total_id: str, context: Context) -> None:
    """In place of the trained arrays, since a SuperNode copies its state for every message."""
    context.state.pop(_HELD, None)
    context.state[_MODEL] = _record(model)
    context.state[_MODEL_ID] = ConfigRecord({"total": total_id})


def _decrypted(key: SecretKey, sealed: ArrayRecord) -> dict[str, Any]:
    forms, [digits] = json.loads(sealed["forms"].data), sealed["digits"].data
    like = {
        name: np.broadcast_to(np.zeros((), dtype), shape) for name, (dtype, shape) in forms.items()
    }
    layout = key.decrypt_ranges(sealed["ranges"].data, like, digits=digits)
    return key.decrypt(sealed["total"].data, layout)


def _held(context: Context) -> dict[str, Any]:
    return _arrays(context.state.array_records[_HELD])


def _arrays(record: ArrayRecord) -> dict[str, Any]:
    return {name: np.asarray(array.numpy(), order="C") for name, array in record.items()}


def _record(arrays: dict[str, Any]) -> ArrayRecord:
    return ArrayRecord({name: Array(array) for name, array in arrays.items()})
