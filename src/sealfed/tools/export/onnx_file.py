"""Exports a model as ONNX: builds the graph, checks it against `predict`, and writes it."""

import json
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from sealfed import __version__
from sealfed.base.errors import ConfigError
from sealfed.base.files import write_atomically, writing
from sealfed.data import out_of_range
from sealfed.learning.task import SavedModel
from sealfed.tools.saved_model import OpenModel

_PACKAGES = ("onnx", "onnxruntime", "onnxscript")
_TRIAL_ROWS = 33
_LARGEST_ERROR = 1e-4  # Rounding in a deep network stays below this, and a wrong graph does not.


def write(opened: OpenModel, out: Path) -> Path:
    """Returns the path of the model card."""
    if out.suffix.lower() != ".onnx":
        raise ConfigError(f'Cannot export to "{out}". Name a file that ends in .onnx.')
    schema = opened.saved.schema
    _require_exportable(opened.saved)
    from sealfed.tools.export import graph, model_card

    with torch.random.fork_rng(devices=[]):
        proto = graph.build(opened.task.exportable(opened.saved), schema, opened.config.data)
    card = model_card.text(opened, out.name)
    proto.producer_name, proto.producer_version, proto.doc_string = "sealfed", __version__, card
    if schema.labels:
        proto.metadata_props.add(key="labels", value=json.dumps(schema.labels))
    content = proto.SerializeToString()
    _check(content, opened)
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, content)
    card_path = out.with_suffix(".model-card.md")
    write_atomically(card_path, card.encode())
    return card_path


def _require_exportable(saved: SavedModel) -> None:
    if saved.schema.kind == "text":
        raise ConfigError(
            "A text model cannot be exported: it hashes each word with xxHash, which ONNX lacks. "
            "Use it with sealfed predict."
        )
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise ConfigError(
            f"Export needs {', '.join(missing)}. In sealfed's source folder, run: "
            "pip install '.[export]'"
        )


def _check(content: bytes, opened: OpenModel) -> None:
    """Tracing can change a model silently, so compare the two on made-up rows."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    schema, (rows, inputs) = opened.saved.schema, _trial(opened.saved)
    predicted = opened.predict(opened.read(rows).rows)
    names = [f"probability_{label}" for label in schema.labels or []] or ["prediction"]
    expected = predicted[names].to_numpy(float)
    try:
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        feed = {each.name: cells for each, cells in zip(session.get_inputs(), inputs, strict=True)}
        [found] = session.run(None, feed)
    except Exception as error:  # Its errors have no base class of their own.
        raise ConfigError(
            f"ONNX Runtime cannot run this model: {error} Use it with sealfed predict."
        ) from error
    allowed = _LARGEST_ERROR * (schema.target[1] if schema.target else 1)
    if not np.allclose(found, expected, rtol=_LARGEST_ERROR, atol=allowed, equal_nan=True):
        raise ConfigError(
            f"As ONNX, this model's outputs differ by up to {np.abs(found - expected).max():.2g}, "
            "so nothing was written. Remove any randomness or state from its forward pass, or "
            "use sealfed predict."
        )


def _trial(saved: SavedModel) -> tuple[pd.DataFrame, list[Any]]:
    """Random rows, as a table and as the graph's inputs."""
    schema, random = saved.schema, np.random.default_rng(0)
    if schema.kind == "image":
        pixels = random.integers(0, 256, (3, *schema.shape), np.uint8)
        images = [image[0] if len(image) == 1 else image.transpose(1, 2, 0) for image in pixels]
        return pd.DataFrame({(schema.features or [])[0]: images}), [pixels.astype(np.float32)]
    moments, columns = out_of_range.moments(schema, saved.card.get("scaling")), dict[str, Any]()
    for feature in schema.columns:
        if feature.kind in ("category", "boolean"):
            options = np.array([*(feature.values or ["yes", "no"]), ""], object)
            columns[feature.name] = random.choice(options, _TRIAL_ROWS)
        else:
            mean, std = moments.get(feature.name, (0, 1))
            numbers = random.normal(mean, 2 * std, _TRIAL_ROWS).astype(np.float32)
            numbers[random.integers(_TRIAL_ROWS)] = np.nan
            columns[feature.name] = numbers
    return pd.DataFrame(columns), [cells[:, None] for cells in columns.values()]
