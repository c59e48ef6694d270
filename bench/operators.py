"""Times each family of operators beside ONNX Runtime on one CPU thread, at a usual size and at ten times that.

The exit status is 1 if a result is wrong, if one is over three times slower than ONNX Runtime's, or if a time grows
more than twice as fast as its work. With --device cuda, Ingot's times are those of a GPU, with its tensors there.
"""

import argparse
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import ingot

SLOWEST_RATIO, GROWTH_MARGIN, ERROR_BOUND = 3.0, 2.0, 1e-3
SHORT_CALL_S = 1e-3  # among a tenth of a second's, some such call is never interrupted
Arrays = dict[str, Any]
rng = np.random.default_rng(0)


class Case(NamedTuple):
    nodes: str  # in ONNX's text syntax, ending in the output y
    feed: Arrays
    constants: Arrays | None = None
    output: str = "float"
    is_random: bool = False
    opset: int = 21
    exact: Callable[[Arrays], np.ndarray] | None = None  # where ONNX Runtime's own result is too far off


def normal(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def boxes(count: int, extent: float, size: float) -> np.ndarray:
    corners = rng.uniform(0, extent, (count, 2))
    return np.float32(np.hstack([corners, corners + rng.uniform(size / 10, size, (count, 2))]))


def on_images(nodes: str, side: int = 56, **constants: Any) -> Callable[[int], Case]:
    return lambda n: Case(nodes, {"x": normal(n, 64, side, side)}, constants)


def on_tokens(nodes: str, output: str = "float", **constants: Any) -> Callable[[int], Case]:
    return lambda n: Case(nodes, {"x": normal(256 * n, 768)}, constants, output)


def recurrent(op_type: str, gates: int, size: int) -> Callable[[int], Case]:
    weights = {"w": normal(2, gates * size, 128) / 11, "r": normal(2, gates * size, size) / size**0.5}
    nodes = f'y = {op_type}<hidden_size={size}, direction="bidirectional">(x, w, r)'
    return lambda n: Case(nodes, {"x": normal(100 * n, 1, 128)}, weights)


def resize(how: str, side: int, to: int) -> Callable[[int], Case]:
    return lambda n: Case(f'y = Resize<{how}>(x, "", "", to)', {"x": normal(n, 3, side, side)}, {"to": [n, 3, to, to]})


def suppression(classes: int, count: int, limit: int, floor: float) -> Callable[[int], Case]:
    def make(n: int) -> Case:
        feed = {"b": boxes(n * count, 640, 200).reshape(n, count, 4), "s": rng.random((n, classes, count), np.float32)}
        limits = {"limit": [limit], "overlap": [0.5], "floor": [floor]}
        return Case("y = NonMaxSuppression(b, s, limit, overlap, floor)", feed, limits, "int64")

    return make


def roi_align(ratio: int) -> Callable[[int], Case]:
    nodes = f"y = RoiAlign<output_height=7, output_width=7, sampling_ratio={ratio}>(x, b, i)"
    return lambda n: Case(
        nodes, {"x": normal(1, 256, 50, 50), "b": boxes(100 * n, 25, 25), "i": np.zeros(100 * n, np.int64)}
    )


def dft(length: int) -> Case:
    def exact(feed: Arrays) -> np.ndarray:
        return np.fft.fft(np.float64(feed["x"]), axis=1).view(np.float64)

    return Case("y = DFT(x)", {"x": normal(1, length, 1)}, exact=exact)


LOOP = """y = Loop<body = b (int64 i, bool c, float[1,128] s) => (bool d, float[1,128] t) {
    row = Gather(x, i)  m = MatMul(s, w)  a = Add(m, row)  t = Tanh(a)  d = Identity(c) }>(n, "", first)"""
WHILE = """y = Loop<body = b (int64 i, bool c, float[1,128] s) => (bool d, float[1,128] t) {
    t = Add(s, one)  m = ReduceMin<keepdims=0>(t)  d = Less(m, n) }>("", yes, x)"""
SCAN = """last, y = Scan<num_scan_inputs=1, body = b (float[128] s, float[128] row) => (float[128] t, float[128] u) {
    a = Mul(s, row)  t = Sigmoid(a)  u = Add(t, row) }>(first, x)"""

# Each takes the scale, 1 or 10, by which its work grows.
FAMILIES: dict[str, Callable[[int], Case]] = {
    "arithmetic": on_tokens("a = Mul(x, b)  y = Add(a, x)", b=normal(768)),
    "activation": on_tokens("y = Gelu(x)"),
    "sine": on_tokens("y = Sin(x)"),
    "cast": on_tokens("y = Cast<to=6>(x)", "int32"),
    "quantise": on_tokens("q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z)", s=2**-5, z=np.uint8(128)),
    "reduction": on_tokens("y = ReduceMean(x, axes)", axes=[1]),
    "arg_max": on_tokens("y = ArgMax<axis=1>(x)", "int64"),
    "layer_norm": on_tokens("y = LayerNormalization(x, b, b)", b=normal(768)),
    "softmax": on_tokens("y = Softmax(x)"),
    "running_sum": on_tokens("y = CumSum(x, axis)", axis=1),
    "transpose": on_tokens("y = Transpose(x)"),
    "matmul": on_tokens("y = MatMul(x, w)", w=normal(768, 768)),
    "einsum": on_tokens('y = Einsum<equation="ik,jk->ij">(x, w)', w=normal(256, 768)),
    "attention": lambda n: Case("y = Attention(x, x, x)", {"x": normal(n, 12, 256, 64)}, opset=23),
    "convolution": on_images("y = Conv<pads=[1,1,1,1]>(x, w)", w=normal(64, 64, 3, 3)),
    "transposed_convolution": on_images("y = ConvTranspose<strides=[2,2]>(x, w)", 28, w=normal(64, 64, 4, 4)),
    "pooling": on_images("y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)", 112),
    "pad_and_concat": on_images("p = Pad(x, pads)  y = Concat<axis=1>(p, p)", pads=[0, 0, 1, 1] * 2),
    "gather": lambda n: Case(
        "y = Gather(table, i)", {"i": rng.integers(0, 9000, 512 * n)}, {"table": normal(9000, 768)}
    ),
    "scatter": lambda n: Case(
        "y = ScatterND(x, i, u)",
        {"x": normal(1024 * n, 256), "i": rng.permutation(1024 * n)[: 256 * n, None], "u": normal(256 * n, 256)},
    ),
    "non_zero": lambda n: Case("y = NonZero(x)", {"x": normal(100_000 * n) > 1}, output="int64"),
    "unique": lambda n: Case("y = Unique(x)", {"x": rng.integers(0, 1000 * n, 10_000 * n)}, output="int64"),
    "top_k": lambda n: Case("y, i = TopK(x, k)", {"x": normal(100_000 * n)}, {"k": [100]}),
    "sort": lambda n: Case("y, i = TopK(x, k)", {"x": normal(4 * n, 5000)}, {"k": [5000]}),
    "suppression_by_class": suppression(80, 8400, 100, 0.99),
    "suppression_of_proposals": suppression(1, 4500, 2**62, 0.0),
    "roi_align": roi_align(2),
    "roi_align_adaptive": roi_align(0),
    "grid_sample": lambda n: Case(
        "y = GridSample(x, g)", {"x": normal(n, 32, 96, 96), "g": np.tanh(normal(n, 96, 96, 2))}
    ),
    "resize_nearest": resize('mode="nearest"', 256, 512),
    "resize_linear": resize('mode="linear"', 256, 600),
    "resize_antialiased": resize('mode="cubic", antialias=1', 1024, 224),
    "dft": lambda n: dft(n << 16),
    "dft_prime": lambda n: dft(10_007 if n == 1 else 100_003),
    "stft": lambda n: Case("y = STFT(x, hop, w)", {"x": normal(1, 48_000 * n, 1)}, {"hop": 128, "w": np.hanning(512)}),
    "lstm": recurrent("LSTM", 4, 256),
    "lstm_wide": recurrent("LSTM", 4, 512),
    "gru": recurrent("GRU", 3, 128),
    "loop": lambda n: Case(
        LOOP, {"x": normal(100 * n, 128)}, {"w": normal(128, 128) / 16, "n": 100 * n, "first": normal(1, 128)}
    ),
    "while_loop": lambda n: Case(
        WHILE, {"x": np.zeros((1, 128), np.float32)}, {"one": 1.0, "n": 100.0 * n, "yes": True}
    ),
    "scan": lambda n: Case(SCAN, {"x": normal(100 * n, 128)}, {"first": normal(128)}),
    "random": lambda n: Case("y = RandomNormalLike(x)", {"x": normal(n, 4, 128, 128)}, is_random=True),
}


def model_of(case: Case) -> bytes:
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {case.opset}]> g () => ({case.output}[] y) {{ {case.nodes} }}'
    )
    for name, array in case.feed.items():
        model.graph.input.append(
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        )
    for name, value in (case.constants or {}).items():
        array = np.asarray(value)
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(np.float32(array) if array.dtype.kind == "f" else array, name)
        )
    return bytes(model.SerializeToString())


def best_ms(call: Callable[[], object], clock: Callable[[], float] = time.thread_time) -> float:
    """The best of a tenth of a second's calls, and of at least three.

    In a virtual machine a thread's clock can stand still for a whole short call, so those go by the wall clock.
    """
    times: list[float] = []
    walls: list[float] = []
    total = 0.0
    while len(times) < 3 or total < 0.1:
        start, wall_start = clock(), time.perf_counter()
        call()
        walls.append(time.perf_counter() - wall_start)
        times.append(clock() - start)
        total += times[-1]
    return 1e3 * (min(walls) if min(walls) < SHORT_CALL_S else min(times))


def gpu_ms(engine: ingot.Engine, feed: Arrays) -> float:
    import torch

    tensors = {name: torch.from_numpy(array).cuda() for name, array in feed.items()}
    return best_ms(lambda: (engine.run(tensors), torch.cuda.synchronize()), time.perf_counter)


def measure(case: Case, device: str) -> tuple[float, float, float]:
    """Ingot's time, ONNX Runtime's, and the relative distance between their results."""
    model, options = model_of(case), onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    engine = ingot.build(model, device=device, precision="fp32", threads=1, level=1)
    ours, theirs = np.float64(engine.run(case.feed)["y"]), np.float64(session.run(None, case.feed)[0])
    theirs = case.exact(case.feed) if case.exact else theirs
    error = (
        0.0
        if case.is_random
        else np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
        if ours.shape == theirs.shape
        else np.inf
    )
    our_ms = best_ms(lambda: engine.run(case.feed)) if device == "cpu" else gpu_ms(engine, case.feed)
    return our_ms, best_ms(lambda: session.run(None, case.feed)), float(error)


def report(name: str, device: str) -> bool:
    small, large = (measure(FAMILIES[name](scale), device) for scale in (1, 10))
    faults = {
        "wrong": not max(small[2], large[2]) <= ERROR_BOUND,
        "slow": max(ours / theirs for ours, theirs, _ in (small, large)) > SLOWEST_RATIO,
        "grows": large[0] > 10 * GROWTH_MARGIN * small[0],
    }
    columns = "".join(f"{ours:10.3f}{theirs:10.3f}{ours / theirs:7.2f}" for ours, theirs, _ in (small, large))
    print(f"{name:26}{columns}{large[0] / small[0]:8.1f}  {' '.join(key for key in faults if faults[key])}", flush=True)
    return not any(faults.values())


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.operators", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(FAMILIES)}; all by default")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    settings = parser.parse_args()
    if unknown := set(settings.names) - FAMILIES.keys():
        parser.error(f"there is no family '{min(unknown)}'")
    onnxruntime.disable_telemetry_events()
    print(
        f"{'Milliseconds':26}{'Ingot':>10}{'ORT':>10}{'ratio':>7}{'10x: Ingot':>10}{'ORT':>10}{'ratio':>7}{'growth':>8}"
    )
    results = [report(name, settings.device) for name in settings.names or FAMILIES]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
