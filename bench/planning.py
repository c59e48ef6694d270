"""Times what a new input shape adds to a run: lowering, the passes, planning and choosing tactics.

The graphs are large and their tensors small. Each figure is the median, over several new shapes, of the processor time
of the first run less that of the second.
"""

import argparse
import logging
import statistics
import time

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import ingot

WIDTH = 32
LENGTHS = (9, 10, 11, 13, 14)


class Builder:
    """builder.Add(a, b) appends a node and returns its output's name."""

    def __init__(self):
        self.nodes, self.weights, self.rng = [], [], np.random.default_rng(0)

    def __getattr__(self, operator):
        def append(*inputs, **attributes):
            name = f"/model/layers.{len(self.nodes)}/{operator}_output_0"
            self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
            return name

        return append

    def constant(self, value, dtype=np.int64):
        return self.Constant(value=numpy_helper.from_array(np.array(value, dtype)))

    def weight(self, *shape):
        values = self.rng.standard_normal(shape, np.float32) / WIDTH
        self.weights.append(numpy_helper.from_array(values, f"model.weight.{len(self.weights)}"))
        return self.weights[-1].name

    def linear(self, x):
        return self.Add(self.MatMul(x, self.weight(WIDTH, WIDTH)), self.weight(WIDTH))


def transformer(b, x):
    """A layer as the tracing exporter spells it, with its shape arithmetic."""

    def heads(y, order):
        sizes = [b.Unsqueeze(b.Gather(b.Shape(y), b.constant(axis)), b.constant([0])) for axis in (0, 1)]
        return b.Transpose(b.Reshape(y, b.Concat(*sizes, b.constant([2, WIDTH // 2]), axis=0)), perm=order)

    centred = b.Sub(x, b.ReduceMean(x, axes=[-1]))
    deviation = b.Sqrt(b.Add(b.ReduceMean(b.Mul(centred, centred), axes=[-1]), b.constant(1e-5, np.float32)))
    y = b.Add(b.Mul(b.Div(centred, deviation), b.weight(WIDTH)), b.weight(WIDTH))
    q, k, v = (heads(b.linear(y), order) for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]))
    mixed = b.MatMul(b.Softmax(b.Mul(b.MatMul(q, k), b.constant(0.25, np.float32))), v)
    x = b.Add(x, b.linear(b.Reshape(b.Transpose(mixed, perm=[0, 2, 1, 3]), b.Shape(x))))
    y = b.linear(x)
    return b.Add(x, b.linear(b.Mul(y, b.Sigmoid(y))))


def convolutions(b, x):
    y = b.Relu(b.Conv(x, b.weight(8, 8, 3, 3), b.weight(8), pads=[1] * 4))
    return b.Relu(b.Add(x, b.Conv(y, b.weight(8, 8, 3, 3), b.weight(8), pads=[1] * 4)))


def elementwise(b, x):
    return b.Add(b.Tanh(b.Mul(x, b.weight(WIDTH))), x)


def pieces(b, x):
    halves = [b.Slice(x, b.constant([start]), b.constant([start + 16]), b.constant([2])) for start in (16, 0)]
    return b.Concat(b.Add(*halves), b.Neg(halves[0]), axis=2)


# Each kind's layer, and its input's shape.
KINDS = {
    "transformer": (transformer, (1, "N", WIDTH)),
    "convolutions": (convolutions, (1, 8, 2, "N")),
    "elementwise": (elementwise, (1, "N", WIDTH)),
    "pieces": (pieces, (1, "N", WIDTH)),
}


def make_model(kind, node_count):
    layer, shape = KINDS[kind]
    builder, last = Builder(), "x"
    while len(builder.nodes) < node_count:
        last = layer(builder, last)
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)] for name in ("x", last)]
    graph = helper.make_graph(builder.nodes, kind, *ends, builder.weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


def run_ms(engine, x):
    start = time.process_time()
    engine.run({"x": x})
    return 1e3 * (time.process_time() - start)


def planning_ms(engine, kind):
    inputs = [np.zeros([length if size == "N" else size for size in KINDS[kind][1]], np.float32) for length in LENGTHS]
    return statistics.median(run_ms(engine, x) - run_ms(engine, x) for x in inputs)


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.planning", description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--nodes", nargs="+", type=int, default=[10_000, 100_000])
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    logging.getLogger("ingot").setLevel(logging.ERROR)
    print(f"{'graph':14}" + "".join(f"{count:>12,} nodes" for count in arguments.nodes))
    for kind in arguments.kinds:
        options = {"device": arguments.device, "level": 0, "threads": 1, "cache": "none"}
        times = [planning_ms(ingot.build(make_model(kind, count), **options), kind) for count in arguments.nodes]
        print(f"{kind:14}" + "".join(f"{ms:15.0f} ms" for ms in times), flush=True)


if __name__ == "__main__":
    main()
