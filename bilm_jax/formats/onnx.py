"""The biLM as an ONNX graph, for any batch and length, with its start state built in.

ONNX's own LSTM has no projection and clips other things, so the layers are `Scan`s.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import NodeProto, TensorProto, checker, helper, load_model, numpy_helper, save_model
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.quant_utils import add_pre_process_metadata

from bilm_jax.config.schema import ModelConfig
from bilm_jax.formats.stored_model import Arrays
from bilm_jax.io.manifests import VERSIONS
from bilm_jax.text.characters import PADDING, marker_ids

MODEL_FILE, _DATA_FILE = "model.onnx", "model.data"
_OPSET, _IR_VERSION = 17, 8


class _Graph:
    """Calling it adds a node and returns its output's name. Arrays and lists become constants."""

    def __init__(self, prefix: str, constants: list[TensorProto]) -> None:
        self.nodes: list[NodeProto] = []
        self._prefix, self.constants = prefix, constants

    def __call__(self, op: str, *inputs: ArrayLike, outputs: int = 1, **attributes: Any) -> Any:
        names = [f"{self._prefix}{op}{len(self.nodes)}_{i}" for i in range(outputs)]
        self.nodes.append(helper.make_node(op, list(map(self._name, inputs)), names, **attributes))
        return names if outputs > 1 else names[0]

    def name(self, value: str, name: str) -> None:
        self.nodes.append(helper.make_node("Identity", [value], [name]))

    def _name(self, value: ArrayLike) -> str:
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return str(self.constants[-1].name)


def write_onnx(config: ModelConfig, weights: Arrays, start: Sequence[Any], folder: Path) -> None:
    """`start` has each layer's cell and hidden state, of shape (direction, 1, size)."""
    g, width, lstm = _Graph("", []), config.encoder.max_characters, config.lstm
    batch, length = (g("Shape", "character_ids", start=i, end=i + 1) for i in (0, 1))
    mask = g("Greater", g("Gather", "character_ids", 0, axis=2), 0)
    places = g("CumSum", counts := g("Cast", mask, to=TensorProto.INT64), 1)
    lengths = g("ReduceSum", counts, [1], keepdims=0)
    # Padding may stand on either side, so each sentence's words are moved to the front.
    _, order = g("TopK", g("Where", mask, places, 2**31), length, largest=0, outputs=2)
    ids = g("GatherND", "character_ids", g("Unsqueeze", order, [2]), batch_dims=1)
    ids = g("Concat", marker_ids(width) + 1, g("Reshape", ids, [-1, width]), axis=0)
    encoded = _encode(g, config, weights, ids)
    words = g("Slice", encoded, [2], [2**62], [0])
    words = g("Reshape", words, g("Concat", batch, length, [lstm.dim], axis=0), allowzero=1)
    words = g("Transpose", words, perm=[1, 0, 2])

    def reverse(x: str) -> str:
        return str(g("ReverseSequence", x, lengths, batch_axis=1, time_axis=0))

    halves = []
    for d in (0, 1):
        marker = g("Expand", g("Gather", encoded, d), g("Concat", [1], batch, [lstm.dim], axis=0))
        x, layers = g("Concat", marker, reverse(words) if d else words, axis=0), [words]
        for i in range(lstm.layers):
            state = [g("Expand", s[d], g("Concat", batch, [1], axis=0)) for s in start[i]]
            y = _lstm(g, config, weights, i, d, x, state)
            x = g("Add", y, x) if lstm.residual and i else y
            output = g("Slice", x, [1], [2**62], [0])
            layers.append(reverse(output) if d else output)
        halves.append(g("Concat", *(g("Unsqueeze", layer, [0]) for layer in layers), axis=0))
    joined = g("Transpose", g("Concat", *halves, axis=3), perm=[2, 1, 0, 3])
    back = g("Unsqueeze", g("Sub", g("Max", places, 1), 1), [2])
    joined = g("Transpose", g("GatherND", joined, back, batch_dims=1), perm=[0, 2, 1, 3])
    g.name(g("Where", g("Unsqueeze", mask, [1, 3]), joined, 0.0), "embeddings")
    g.name(mask, "mask")

    info = helper.make_tensor_value_info
    shape: list[str | int] = ["batch", lstm.layers + 1, "words", 2 * lstm.dim]
    inputs = [info("character_ids", TensorProto.INT64, ["batch", "words", width])]
    outputs = [
        info("embeddings", TensorProto.FLOAT, shape),
        info("mask", TensorProto.BOOL, ["batch", "words"]),
    ]
    model = helper.make_model(
        helper.make_graph(g.nodes, "bilm", inputs, outputs, g.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="bilm-jax",
        model_version=VERSIONS["export"],
    )
    large = sum(x.nbytes for x in weights.values()) > 1.9e9  # a protobuf holds at most 2 GB
    save_model(model, folder / MODEL_FILE, save_as_external_data=large, location=_DATA_FILE)
    checker.check_model(folder / MODEL_FILE)


def quantize(folder: Path) -> None:
    """Rounds the matmuls' weights to 7 bits, since sums of 8 overflow on CPUs without VNNI."""
    add_pre_process_metadata(model := load_model(folder / MODEL_FILE))  # it has nothing to fold
    quantize_dynamic(
        model,
        rounded := folder / "int8.onnx",
        op_types_to_quantize=["MatMul"],
        per_channel=True,
        reduce_range=True,
        extra_options={"EnableSubgraph": True},
    )
    rounded.replace(folder / MODEL_FILE)
    (folder / _DATA_FILE).unlink(missing_ok=True)


def _encode(g: _Graph, config: ModelConfig, weights: Arrays, ids: str) -> str:
    def affine(name: str, x: str) -> str:
        kernel, bias = (weights[f"encoder.{name}.{part}"] for part in ("kernel", "bias"))
        return str(g("Add", g("MatMul", x, kernel), bias))

    # All windows of pure padding give the same response, so one past the longest word is enough.
    used = g("And", g("Greater", ids, 0), g("Less", ids, PADDING + 1))
    longest = g("ReduceMax", g("ReduceSum", g("Cast", used, to=TensorProto.INT64), [1], keepdims=0))
    widest = max(width for width, _ in config.encoder.filters)
    ids = g("Slice", ids, [0], g("Add", longest, widest), [1])
    table = np.pad(weights["encoder.characters"], ((1, 0), (0, 0)))  # id 0 is a padding word's
    embedded, pooled = g("Transpose", g("Gather", table, ids), perm=[0, 2, 1]), []
    for i in range(len(config.encoder.filters)):
        kernel, bias = (weights[f"encoder.filter{i}.{part}"] for part in ("kernel", "bias"))
        pooled.append(g("ReduceMax", g("Conv", embedded, kernel.T, bias), axes=[2], keepdims=0))
    x = g(config.encoder.activation.capitalize(), g("Concat", *pooled, axis=1))
    for i in range(config.encoder.highways):
        gate = g("Sigmoid", affine(f"highway{i}.gate", x))
        changed = g("Relu", affine(f"highway{i}.transform", x))
        x = g("Add", g("Mul", gate, changed), g("Mul", g("Sub", 1.0, gate), x))
    return affine("projection", x) if "encoder.projection.kernel" in weights else str(x)


def _lstm(
    g: _Graph, config: ModelConfig, weights: Arrays, layer: int, d: int, x: str, state: list[str]
) -> str:
    lstm, prefix = config.lstm, f"lstm{layer}."
    own = {k.removeprefix(prefix): w[d] for k, w in weights.items() if k.startswith(prefix)}
    step = _Graph(f"{prefix}{d}.", g.constants)
    inputs = cell, hidden, from_input = [f"{prefix}{d}.{name}" for name in ("cell", "hidden", "x")]

    def clip(value: str, limit: float | None) -> str:
        return value if limit is None else str(step("Clip", value, -limit, limit))

    gates = step("Add", from_input, step("MatMul", hidden, own["recurrent_kernel"]))
    entry, candidate, forget, output = step("Split", gates, outputs=4, axis=1)
    kept = step("Mul", step("Sigmoid", step("Add", forget, 1.0)), cell)
    added = step("Mul", step("Sigmoid", entry), step("Tanh", candidate))
    cell = clip(step("Add", kept, added), lstm.cell_clip)
    hidden = step("Mul", step("Sigmoid", output), step("Tanh", cell))
    if lstm.projects:
        hidden = clip(step("MatMul", hidden, own["projection"]), lstm.projection_clip)
    outputs = [cell, hidden, step("Identity", hidden)]
    takes, gives = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, None]) for name in names]
        for names in (inputs, outputs)
    )
    body = helper.make_graph(step.nodes, f"{prefix}{d}", takes, gives)
    sequence = g("Add", g("MatMul", x, own["input_kernel"]), own["bias"])
    return str(g("Scan", *state, sequence, outputs=3, body=body, num_scan_inputs=1)[2])
