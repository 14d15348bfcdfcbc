"""The ONNX graph: nodes that encode each column as `TabularInputs` does, and then the model."""

import logging
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
import pandas as pd
import torch
from onnx import TensorProto, compose, helper, numpy_helper

from sealfed.base.errors import ConfigError, explain
from sealfed.config.settings import DataConfig
from sealfed.data import cells
from sealfed.data.cells import Column
from sealfed.data.schema import Feature, Schema
from sealfed.tools.export import spellings

OPSET = 20  # The first with RegexFullMatch.
TEXT_KINDS = ("category", "boolean")

_PREFIX = "sealfed/"  # Keeps inner names apart from those of the columns.
_BOOLEANS = ("true", "yes", "1", "false", "no", "0")


def output_name(schema: Schema) -> str:
    return "probabilities" if schema.labels else "value"


def input_name(column: str, schema: Schema) -> str:
    """In ONNX an input cannot share the output's name."""
    return f"input_{column}" if column == output_name(schema) else column


def missing_numbers(column: str, config: DataConfig) -> list[float]:
    """The numbers that data.missing lists for this column, such as -999."""
    listed = pd.Series(_missing(column, config), dtype=str)
    return list(pd.to_numeric(listed, errors="coerce").dropna())


def build(module: torch.nn.Module, schema: Schema, config: DataConfig) -> onnx.ModelProto:
    """`module` maps encoded inputs to the outputs."""
    model = compose.add_prefix(_traced(module, schema.shape), _PREFIX)
    graph, before, after = model.graph, _Nodes("encoding"), _Nodes("output")
    [encoded], [output] = graph.input, graph.output
    result = output.name
    if schema.kind == "image":
        name = input_name((schema.features or [])[0], schema)
        sizes: list[str | int] = ["rows", *schema.shape]
        inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, sizes)]
        before.add("Identity", name, output=encoded.name)
    else:
        inputs = [_input(feature, schema) for feature in schema.columns]
        for is_readable in _encode(before, schema, config, encoded.name):
            nan = after.add("CastLike", after.constant(np.nan), result)
            result = after.add("Where", is_readable, result, nan)
    after.add("Identity", result, output=output_name(schema))
    kind, width = output.type.tensor_type.elem_type, len(schema.labels or []) or 1
    outputs = [helper.make_tensor_value_info(output_name(schema), kind, ["rows", width])]
    nodes = [*before.nodes, *graph.node, *after.nodes]
    for node in nodes:
        node.ClearField("metadata_props")  # Stack traces, with this machine's paths.
    graph.CopyFrom(helper.make_graph(nodes, "sealfed", inputs, outputs, graph.initializer))
    return model


def _traced(module: torch.nn.Module, shape: tuple[int, ...]) -> onnx.ModelProto:
    # The exporter's notes are about its own internals and packages that the model does not use.
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                (torch.zeros(2, *shape),),
                dynamo=True,
                dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = explain(error.__cause__ if isinstance(error.__cause__, Exception) else error)
        raise ConfigError(
            f"PyTorch cannot convert this model to ONNX. {cause.splitlines()[0][:300]} "
            "Remove any branch on the inputs' values or number, or use sealfed predict."
        ) from error
    finally:
        log.setLevel(level)
    assert program is not None
    return program.model_proto


class _Nodes:
    def __init__(self, name: str) -> None:
        self._name, self.nodes = name, list[onnx.NodeProto]()

    def add(self, operator: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        """Returns the name of the node's output."""
        output = output or f"{_PREFIX}{self._name}/{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def constant(self, value: float) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, np.float32)))

    def matches(self, text: str, keys: Iterable[str]) -> str:
        pattern = "|".join(f"(?:{spellings.pattern(key)})" for key in keys)
        return self.add("RegexFullMatch", text, pattern=pattern or r"[^\s\S]")

    def as_float(self, flags: str) -> str:
        return self.add("Cast", flags, to=TensorProto.FLOAT)


def _input(feature: Feature, schema: Schema) -> onnx.ValueInfoProto:
    kind = TensorProto.STRING if feature.kind in TEXT_KINDS else TensorProto.FLOAT
    return helper.make_tensor_value_info(input_name(feature.name, schema), kind, ["rows", 1])


def _encode(nodes: _Nodes, schema: Schema, config: DataConfig, output: str) -> list[str]:
    """Numbers, then missing-value indicators, then one-hot categories.

    Returns, for each boolean column, whether each row's text could be read. A graph cannot raise
    an error as `predict` does, so such a row's output becomes NaN.
    """
    numbers, gaps, one_hot, readable = [], [], [], []
    for feature in schema.columns:
        name, missing = input_name(feature.name, schema), _missing(feature.name, config)
        if feature.values:
            for key in feature.values:
                one_hot.append(nodes.as_float(nodes.matches(name, {key} - {*missing})))
            continue
        number = name
        if feature.kind == "boolean":
            words = [word for word in _BOOLEANS if word not in missing]
            values = Column(pd.Series(words, dtype=str)).as_numbers("")
            is_true = nodes.matches(name, np.array(words)[values == 1].tolist())
            is_known, nan = nodes.matches(name, words), nodes.constant(np.nan)
            number = nodes.add("Where", is_known, nodes.as_float(is_true), nan)
            readable.append(nodes.matches(name, [*words, "", *cells.BLANKS, *missing]))
        else:
            for code in missing_numbers(feature.name, config):
                is_code = nodes.add("Equal", name, nodes.constant(code))
                number = nodes.add("Where", is_code, nodes.constant(np.nan), number)
        numbers.append(number)
        if feature.gaps:
            gaps.append(nodes.as_float(nodes.add("IsNaN", number)))
    nodes.add("Concat", *numbers, *gaps, *one_hot, axis=1, output=output)
    return readable


def _missing(name: str, config: DataConfig) -> list[str]:
    return sorted(cells.keys(cells.missing_spellings(name, config)))
