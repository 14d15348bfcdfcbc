"""`sealfed export`: open a saved model, and hand it to the exporter that its task names."""

from importlib import import_module
from pathlib import Path

from sealfed.base.errors import ConfigError
from sealfed.learning.models import Builder
from sealfed.tools.saved_model import open_model


def export(
    folder: str | Path,
    out: str | Path,
    *,
    site: str | None = None,
    model: str | Builder | None = None,
) -> Path:
    """Write a model for use without sealfed, with a model card.

    A table's or an image's model becomes an ONNX file with one input for each column, by its name,
    and the output `probabilities` or `value`. It holds the encoding and the scaling, and is checked
    against `predict` before it is written. A pretrained model becomes a folder that transformers
    loads, with its adapter merged in.

    Args:
        folder: A run's folder, or that of one of its models.
        out: The .onnx file. For NAME.onnx, the card is NAME.model-card.md. For a
            pretrained model, a new folder.
        site: Export this site's personal model in place of the global one.
        model: Replaces the run's model.name, if that has moved or came from Python.

    Returns:
        The path of the model card.

    Raises:
        ConfigError: If the folder has no such model, ONNX cannot hold it, or a package is missing.
        DataError: If the model's files are damaged.
    """
    opened = open_model(folder, site, model)
    opened.require_columns()
    if opened.task.exporter is None:
        raise ConfigError("This kind of model cannot be exported. Use it with sealfed predict.")
    card: Path = import_module(opened.task.exporter).write(opened, Path(out))
    return card
