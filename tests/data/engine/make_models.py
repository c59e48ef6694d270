"""Writes the models that the C tests of engines use.

format1.engine and format1.cache were built once from small.onnx, and are never rebuilt: they stand for old files.
So do fp8.engine and int8.engine, which are `convolutions()` of tests/layered_models.py, calibrated on `picture(1)`.
"""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

# With an input of ones, each inner output of channel k is max(0, 36 * (k - 2) / 64 + 1).
SMALL = """(float[1, 4, H, W] x) => (float[1, 8, H, W] y) {
    c = Conv<pads = [1, 1, 1, 1]>(x, w, b)
    y = Relu(c)
}"""
STAGED = """(float[N] x, int64[1] count) => (float[M] y) {
    zero = Constant<value = float {0}>()
    doubled = Add(x, x)
    positive = Greater(x, zero)
    kept = Compress(doubled, positive)
    y = Tile(kept, count)
}"""
LAYERS = """(float[1, 16, H, W] x) => (float[1, 16, H, W] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w, b)
    r = Relu(a)
    n = InstanceNormalization(r, b, b)
    last = Transpose<perm = [0, 2, 3, 1]>(n)
    m = MatMul(last, square)
    s = Softmax(m)
    first = Transpose<perm = [0, 3, 1, 2]>(s)
    y = Add(first, x)
}"""
# With one frame, its steps are of other kinds than with several.
FRAMES = """(float[1, 256, T, H, W] x) => (float[1, 256, T, H, W] y) {
    shape = Constant<value = int64[5] {256, 256, 3, 1, 1}>()
    spatial = Expand(w, shape)
    temporal = Expand(v, shape)
    a = Conv<pads = [2, 1, 1, 0, 1, 1]>(x, spatial)
    b = Conv<pads = [2, 0, 0, 0, 0, 0]>(a, temporal)
    y = Add(a, b)
}"""
# Its weights are made on the device, by a copy that transposes.
EXPANDED = """(float[1, 64, 16, 16] x) => (float[1, 256, 14, 14] y) {
    shape = Constant<value = int64[4] {256, 64, 3, 3}>()
    filters = Expand(w, shape)
    y = Conv(x, filters)
}"""
INNER = """(float[17, 2] x) => (float[17, 1] y) {
    a = MatMul(x, first)
    t = Tanh(a)
    b = MatMul(t, w)
    y = MatMul(b, last)
}"""


def save(name, graph, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> {name} {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(v.astype(np.float32), k) for k, v in weights.items())
    onnx.save(model, Path(__file__).with_name(f"{name}.onnx"))


save("small", SMALL, w=np.ones((8, 4, 3, 3)) * (np.arange(8).reshape(8, 1, 1, 1) - 2) / 64, b=np.ones(8))
save("staged", STAGED)
WAVE = np.sin(np.arange(2048.0) ** 2)
save("inner", INNER, first=WAVE[:128].reshape(2, 64), w=WAVE.reshape(64, 32), last=WAVE[:32, None])
save("layers", LAYERS, w=np.ones((16, 16, 3, 3)) / 64, b=np.ones(16), square=np.eye(16))
save("frames", FRAMES, w=np.arange(9).reshape(3, 3), v=np.arange(3).reshape(3, 1, 1))
save("expanded", EXPANDED, w=np.arange(576).reshape(1, 64, 3, 3))
