"""A page of Markdown on what an exported model takes and gives, and how far it was tested."""

from collections.abc import Iterator

from sealfed.data import out_of_range
from sealfed.data.schema import Feature
from sealfed.tools.export import graph
from sealfed.tools.export.card_parts import LIMITS, code, origin, training
from sealfed.tools.saved_model import OpenModel


def text(opened: OpenModel, file_name: str) -> str:
    parts = _purpose(opened), _inputs(opened), training(opened)
    lines = [f"# Model card for {code(file_name)}", *(line for part in parts for line in part)]
    return "\n".join([*lines, LIMITS])


def _purpose(opened: OpenModel) -> Iterator[str]:
    schema = opened.saved.schema
    yield origin(opened)
    if schema.labels:
        yield f"The output `probabilities` has a column for each class of {code(schema.label)}:"
        yield ", ".join(map(code, schema.labels)) + "."
    else:
        yield f"The output `value` has one column, the prediction for {code(schema.label)}."


def _inputs(opened: OpenModel) -> Iterator[str]:
    schema = opened.saved.schema
    yield "\n## Inputs\n"
    if schema.kind == "image":
        channels, height, width = schema.shape
        name = graph.input_name((schema.features or [])[0], schema)
        yield f"{code(name)} is float32 of shape (rows, {channels}, {height}, {width}):"
        yield f"{'RGB' if channels == 3 else 'grey'} pixels from 0 to 255. Turn each image upright,"
        yield "lay it on white, and stretch it to that size with Pillow's bilinear filter."
        return
    yield "Each has the shape (rows, 1). A missing value is NaN, or an empty string.\n"
    yield "| Input | Type | Values |\n|---|---|---|"
    for feature in schema.columns:
        kind = "string" if feature.kind in graph.TEXT_KINDS else "float32"
        name = code(graph.input_name(feature.name, schema))
        yield f"| {name} | {kind} | {_values(feature, opened)} |"


def _values(feature: Feature, opened: OpenModel) -> str:
    if feature.values:
        return ", ".join(map(code, feature.values)) + ". Any other counts as missing"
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
