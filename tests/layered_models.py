"""Small models whose inner layers are large enough for 8 bits."""

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

WIDTH, ROWS, CHANNELS = 64, 24, 32


def node(operator: str, inputs: list[str], name: str, **attributes: object):
    return helper.make_node(operator, inputs, [name], name=name, **attributes)


def serialized(nodes: list, weights: dict, shape: list, dtype: int = TensorProto.FLOAT) -> bytes:
    """The input is "x", and the last node's name is the output's. Float weights are converted to `dtype`."""
    floats = helper.tensor_dtype_to_np_dtype(dtype)
    arrays = {name: x.astype(floats) if x.dtype.kind == "f" else x for name, x in weights.items()}
    graph = helper.make_graph(
        nodes,
        "layered",
        [helper.make_tensor_value_info("x", dtype, shape)],
        [helper.make_tensor_value_info(nodes[-1].name, dtype, None)],
        [numpy_helper.from_array(x, name) for name, x in arrays.items()],
    )
    model: ModelProto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)])
    return model.SerializeToString()


def matrix(rng: np.random.Generator, rows: int = WIDTH, columns: int = WIDTH) -> np.ndarray:
    return rng.standard_normal((rows, columns)) / rows**0.5


def branches(gains: list[float], rows: int | str = ROWS) -> bytes:
    """A first layer, then "layer0", "layer1"... each adding to a stream, then "y". A layer's error follows its gain."""
    rng = np.random.default_rng(0)
    nodes, weights, stream = [node("MatMul", ["x", "w_first"], "first")], {"w_first": matrix(rng)}, "first"
    for i, gain in enumerate(gains):
        weights[f"w{i}"] = gain * matrix(rng)
        nodes += [node("Tanh", [stream], f"in{i}"), node("MatMul", [f"in{i}", f"w{i}"], f"layer{i}")]
        nodes.append(node("Add", [stream, f"layer{i}"], f"sum{i}"))
        stream = f"sum{i}"
    return serialized(
        [*nodes, node("MatMul", [stream, "w_last"], "y")], weights | {"w_last": matrix(rng)}, [rows, WIDTH]
    )


def rows(seed: int, count: int = ROWS) -> dict[str, np.ndarray]:
    return {"x": np.random.default_rng(seed).standard_normal((count, WIDTH), np.float32)}


def convolutions(shape: tuple = (1, 3, 8, 8), dtype: int = TensorProto.FLOAT) -> bytes:
    """ "first", "conv0", "conv1" and "y", from a picture to a picture. The channels' ranges differ."""
    rng = np.random.default_rng(0)
    sizes = {"first": (CHANNELS, 3), "conv0": (CHANNELS, CHANNELS), "conv1": (CHANNELS, CHANNELS), "y": (3, CHANNELS)}
    nodes, weights, x = [], {}, "x"
    for name, (filters, channels) in sizes.items():
        gains = rng.uniform(0.2, 2, (filters, 1, 1, 1)) / (3 * channels**0.5)
        weights[f"w_{name}"] = gains * rng.standard_normal((filters, channels, 3, 3))
        nodes += [node("Conv", [x, f"w_{name}"], name, pads=[1] * 4), node("Relu", [name], x := f"{name}_relu")]
    return serialized(nodes[:-1], weights, list(shape), dtype)


def picture(seed: int, shape: tuple = (1, 3, 8, 8)) -> dict[str, np.ndarray]:
    return {"x": np.random.default_rng(seed).random(shape, np.float32)}


def types_of(description: dict) -> dict[str, str]:
    return {layer["node"]: layer["type"] for layer in description["layers"]}


def distance(found: np.ndarray, right: np.ndarray) -> float:
    found, right = found.astype(np.float64), right.astype(np.float64)
    return float(np.linalg.norm(found - right) / np.linalg.norm(right))
