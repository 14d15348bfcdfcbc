"""A page of Markdown on what an exported model takes and gives, and how far it was tested."""

import json
from collections.abc import Iterator
from pathlib import PurePath

from sealfed import __version__
from sealfed.data import out_of_range
from sealfed.data.schema import Feature
from sealfed.output import summary_text
from sealfed.output.run_folder import read_json
from sealfed.tools.export import graph
from sealfed.tools.saved_model import OpenModel

_LIMITS = """
## Limits

- Check the model on your own labelled rows before you rely on it, as with `sealfed evaluate`.
- Predictions for inputs far from the training rows' are unreliable, and this file does not mark
  them.
- Secure aggregation does not hide what a model's weights reveal of its training rows.
"""


def text(opened: OpenModel, file_name: str) -> str:
    parts = _purpose(opened), _inputs(opened), _training(opened)
    lines = [f"# Model card for {_code(file_name)}", *(line for part in parts for line in part)]
    return "\n".join([*lines, _LIMITS])


def _purpose(opened: OpenModel) -> Iterator[str]:
    card, schema = opened.saved.card, opened.saved.schema
    whose = f"The model of site {_code(card['site'])}" if card.get("site") else "The global model"
    yield f"\n{whose} of a federated study, exported by sealfed {__version__}."
    if schema.labels:
        yield f"The output `probabilities` has a column for each class of {_code(schema.label)}:"
        yield ", ".join(map(_code, schema.labels)) + "."
    else:
        yield f"The output `value` has one column, the prediction for {_code(schema.label)}."


def _inputs(opened: OpenModel) -> Iterator[str]:
    schema = opened.saved.schema
    yield "\n## Inputs\n"
    if schema.kind == "image":
        channels, height, width = schema.shape
        name = graph.input_name((schema.features or [])[0], schema)
        yield f"{_code(name)} is float32 of shape (rows, {channels}, {height}, {width}):"
        yield f"{'RGB' if channels == 3 else 'grey'} pixels from 0 to 255. Turn each image upright,"
        yield "lay it on white, and stretch it to that size with Pillow's bilinear filter."
        return
    yield "Each has the shape (rows, 1). A missing value is NaN, or an empty string.\n"
    yield "| Input | Type | Values |\n|---|---|---|"
    for feature in schema.columns:
        kind = "string" if feature.kind in graph.TEXT_KINDS else "float32"
        name = _code(graph.input_name(feature.name, schema))
        yield f"| {name} | {kind} | {_values(feature, opened)} |"


def _values(feature: Feature, opened: OpenModel) -> str:
    if feature.values:
        return ", ".join(map(_code, feature.values)) + ". Any other counts as missing"
    if feature.kind == "boolean":
        return "yes, true or 1, and no, false or 0. Another word makes the output NaN"
    words = "Days since 1899-12-30" if feature.kind == "date" else "A number"
    moments = out_of_range.moments(opened.saved.schema, opened.saved.card.get("scaling"))
    if feature.name in moments:
        mean, std = moments[feature.name]
        words += f", with a training mean of {mean:.5g} and a deviation of {std:.3g}"
    if codes := graph.missing_numbers(feature.name, opened.config.data):
        words += ". Also missing: " + ", ".join(f"{code:g}" for code in codes)
    return words


def _training(opened: OpenModel) -> Iterator[str]:
    yield "\n## Training\n"
    card, folder = opened.saved.card, opened.run_folder
    name = PurePath(card.get("model") or "").name  # A plug-in's folder is nobody else's concern.
    yield f"- Model: {_code(name) if name else 'given from Python'}."
    if folder is None or not (folder / "summary.json").is_file():
        yield "- The run's summary was not beside the model, so its scores are not known."
        return
    summary = read_json(folder / "summary.json")
    yield (
        f"- Method {_code(summary['method'])} at {summary['sites']} sites for {summary['rounds']} "
        f"rounds, with protection {_code(summary['protection'])}."
    )
    if card.get("site"):
        scores = (card.get("scores") or {}).get("personal")
        yield f"- On this site's test rows: {summary_text.score(scores)}."
    else:
        yield f"- On the sites' test rows: {summary_text.score(summary['global'])}."
    if spent := summary.get("privacy"):
        yield f"- ε = {spent['epsilon']:,.2f} at δ = {spent['delta']:g}, for {spent['covers']}."
    else:
        yield "- No differential privacy."


def _code(value: object) -> str:
    """A code span, in which a user's text stays text, also inside a table."""
    escaped = json.dumps(str(value), ensure_ascii=False)[1:-1]
    return "`" + escaped.replace("`", r"\u0060").replace("|", r"\u007c") + "`"
