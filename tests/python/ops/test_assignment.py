"""Assignment to a slice needs no scatter, and any other indices still get one."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import ingot

SHAPE = (4, 7, 6)


def grid(*axes):
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1)


SLICES = {
    "whole": grid(range(4), range(7)),
    "block": grid(range(1, 3), range(2, 7), range(5)),
    "odd columns": grid(range(4), range(7), range(1, 6, 2)),
    "strides that do not divide": grid(range(0, 4, 3), range(2, 7, 2), range(1, 6, 4)),
    "one row": grid([2], range(4, 7)),
    "one element": np.array([3, 6, 5]),
}
OTHERS = {
    "uneven": grid([0, 1, 3]),
    "falling": grid([2, 1], range(7)),
    "negative": grid([-2, -1]),
    "diagonal": np.array([[0, 0], [1, 1], [2, 2]]),
    "transposed": grid(range(3), range(3)).swapaxes(0, 1),
}


@pytest.mark.parametrize("name", [*SLICES, *OTHERS])
def test_constant_indices(device, name):
    indices = (SLICES | OTHERS)[name].astype(np.int64)
    picked = tuple(np.moveaxis(indices, -1, 0))
    rng = np.random.default_rng(0)
    data = rng.standard_normal(SHAPE, np.float32)
    feeds = {"data": data, "updates": rng.standard_normal(data[picked].shape, np.float32)}
    graph = helper.make_graph(
        [helper.make_node("ScatterND", ["data", "indices", "updates"], ["y"])],
        "assign",
        [helper.make_tensor_value_info(key, TensorProto.FLOAT, value.shape) for key, value in feeds.items()],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, SHAPE)],
        [numpy_helper.from_array(indices, "indices")],
    )
    engine = ingot.build(helper.make_model(graph).SerializeToString(), device=device, precision="fp32")
    expected = data.copy()
    expected[picked] = feeds["updates"]
    np.testing.assert_array_equal(engine.run(feeds)["y"], expected)
    assert ("scatter" in str(engine.describe()["steps"])) == (name in OTHERS)


@pytest.mark.parametrize("period", [2, 3])
def test_data_is_dropped_only_if_two_assignments_cover_it(device, period):
    rng = np.random.default_rng(0)
    data, updates = rng.standard_normal(SHAPE, np.float32), rng.standard_normal((4, 7, 6 // period), np.float32)
    constants = {"data": data} | {f"at{i}": grid(range(4), range(7), range(i, 6, period)) for i in range(2)}
    graph = helper.make_graph(
        [
            helper.make_node("ScatterND", ["data", "at0", "updates"], ["first"]),
            helper.make_node("Neg", ["updates"], ["negated"]),
            helper.make_node("ScatterND", ["first", "at1", "negated"], ["y"]),
        ],
        "assign",
        [helper.make_tensor_value_info("updates", TensorProto.FLOAT, updates.shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, SHAPE)],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    engine = ingot.build(helper.make_model(graph).SerializeToString(), device=device, precision="fp32")
    expected = data.copy()
    expected[..., 0::period], expected[..., 1::period] = updates, -updates
    np.testing.assert_array_equal(engine.run({"updates": updates})["y"], expected)
    moved = sum(step["bytes"] for step in engine.describe()["steps"])
    assert (moved >= 2 * data.nbytes + 2 * updates.nbytes) == (period == 3)
