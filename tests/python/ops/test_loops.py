"""Recurrent layers, Loop and Scan: their answers, and that long ones stay loops."""

import numpy as np
import onnx
import pytest

import ingot
from onnx_runtime_check import Fixed, assert_close, build, check_model, node_model, session_of
from small_models import model_bytes

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def primitives(engine):
    return [step["primitive"] for step in engine.describe()["steps"]]


def layer(op_type, steps, batch, size, direction, *, full=True, peepholes=False, **how):
    rng, ways, width = np.random.default_rng(size), 2 if direction == "bidirectional" else 1, GATES[op_type] * size

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    recurrence = normal(ways, width, size) / np.float32(size**0.5 * 1.5)
    inputs = [
        normal(steps, batch, 6),
        Fixed(normal(ways, width, 6) / 2),
        recurrence if size == 5 else Fixed(recurrence),
    ]
    if full:
        lengths = np.int32([steps, *rng.integers(1, steps + 1, batch - 1)])
        inputs += [Fixed(normal(ways, 2 * width) / 2), lengths, normal(ways, batch, size)]
        inputs += [normal(ways, batch, size)] * (op_type == "LSTM") + [Fixed(normal(ways, 3 * size) / 2)] * peepholes
    return node_model(
        op_type, inputs, "fff" if op_type == "LSTM" else "ff", hidden_size=size, direction=direction, **how
    )


CELLS = [("LSTM", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1}), ("RNN", {})]


@pytest.mark.parametrize(("op_type", "how"), CELLS, ids=str)
@pytest.mark.parametrize(
    ("steps", "batch", "size", "direction", "full"),
    [
        (1, 1, 5, "forward", True),
        (9, 19, 37, "bidirectional", True),
        (30, 2, 128, "reverse", False),
        (7, 3, 250, "bidirectional", True),
    ],
)
def test_a_usual_layer_is_one_step(any_device, op_type, how, steps, batch, size, direction, full):
    engine = check_model(*layer(op_type, steps, batch, size, direction, full=full, **how), any_device)
    assert primitives(engine).count("recurrent") == 1


def test_a_layer_with_rectifiers_or_its_batch_first(device):
    check_model(*layer("RNN", 20, 2, 9, "bidirectional", activations=["Relu", "Relu"]), device)
    rng = np.random.default_rng(0)
    x, w, r, h = (
        rng.standard_normal(shape, np.float32) / 2 for shape in [(3, 20, 6), (2, 32, 6), (2, 32, 8), (3, 2, 8)]
    )
    how = {"hidden_size": 8, "direction": "bidirectional"}
    model, feed = node_model("LSTM", [x.swapaxes(0, 1).copy(), w, r, None, None, h.swapaxes(0, 1).copy()], "fff", **how)
    y, last_h, last_c = session_of(model).run(None, feed)
    model, feed = node_model("LSTM", [x, w, r, None, None, h], "fff", layout=1, **how)
    assert_close(
        build(model, device).run(feed), [y.transpose(2, 0, 1, 3), last_h.swapaxes(0, 1), last_c.swapaxes(0, 1)]
    )


@pytest.mark.parametrize(
    ("op_type", "size", "how"),
    [
        ("LSTM", 7, {"peepholes": True}),
        (
            "GRU",
            7,
            {
                "activations": ["HardSigmoid", "Softsign"] * 2,
                "activation_alpha": [0.2] * 2,
                "activation_beta": [0.5] * 2,
            },
        ),
        ("LSTM", 264, {}),
    ],
)
def test_any_other_layer_is_a_loop(device, op_type, size, how):
    assert primitives(check_model(*layer(op_type, 21, 3, size, "bidirectional", **how), device)).count("loop") == 2


@pytest.mark.parametrize("size", [128, 512])
def test_a_layer_has_as_many_steps_at_any_length(size):
    counts = {
        len(primitives(build(layer("LSTM", steps, 1, size, "forward")[0], "reference"))) for steps in (100, 200_000)
    }
    assert len(counts) == 1


def loop_model(inputs, outputs, operands, body, rest=""):
    return model_bytes(
        f"""({inputs}) => ({", ".join(f"float[?,?] {name}" for name in outputs.split(", "))})
        <float one = {{1}}, float half = {{0.5}}, bool yes = {{1}}, int64[1] first = {{0}}, int64[1] single = {{1}}>
        {{ {rest.partition("|")[0]} {operands[0]} = Loop<body = b {body}>({operands[1]}) {rest.partition("|")[2]} }}"""
    )


X = np.random.default_rng(0).standard_normal((60, 5), np.float32)


def counted(count, body, outputs="y", operands=None, rest=""):
    rest = f"n = Constant<value_int={count}>()  start = Slice(x, first, single) {rest}"
    return loop_model("float[60,5] x", outputs, operands or (outputs, "n, yes, start"), body, rest)


STATE = "(int64 i, bool c, float[?,?] s) => (bool d, float[?,?] t"
ROLLED = {
    "carries_and_collects": counted(
        50,
        STATE + ", float[5] r) { d = Identity(c) r0 = Gather(x, i) w = Tanh(x) m = ReduceMean(w) a = Mul(s, m) "
        "t = Add(a, r0) r = Squeeze(t, first) }",
        "y, rows",
    ),
    "first_pass_widens": counted(40, STATE + ") { d = Identity(c) a = Mul(s, half) t = Add(a, x) }"),
    "swaps_and_passes_on": counted(
        33,
        "(int64 i, bool c, float[?,?] p, float[?,?] q, float[?,?] k) => (bool d, float[?,?] u, float[?,?] v, "
        "float[?,?] l)"
        "{ d = Identity(c) u = Identity(q) e = Sin(k) f = Mul(p, half) v = Add(f, e) l = Identity(k) }",
        "y, z, same",
        ("y, z, same", "n, yes, start, start, start"),
    ),
    "nested": counted(
        20,
        STATE + ") { d = Identity(c) r = Gather(x, i) t = Loop<body = inner (int64 j, bool e, float[?,?] p) "
        "=> (bool f, float[?,?] q)"
        "{ f = Identity(e) a = Mul(p, half) g = Gather(x, j) h = Mul(r, g) q = Add(a, h) }>(n, yes, s) }",
    ),
    "appends_to_a_sequence": counted(
        45,
        "(int64 i, bool c, seq(float[?]) s) => (bool d, seq(float[?]) t) { d = Identity(c) r = Gather(x, i) "
        "q = Tanh(r) t = SequenceInsert(s, q) }",
        operands=("list", "n, yes, empty"),
        rest="empty = SequenceEmpty() | y = ConcatFromSequence<axis=1, new_axis=1>(list)",
    ),
    "appends_twice_to_a_begun_sequence": counted(
        17,
        "(int64 i, bool c, seq(float[?,?]) s) => (bool d, seq(float[?,?]) t)"
        "{ d = Identity(c) r = Gather(x, i) q = Mul(start, r) u = SequenceInsert(s, q) t = SequenceInsert(u, start) }",
        operands=("list", "n, yes, begun"),
        rest="begun = SequenceConstruct(x) | y = ConcatFromSequence<axis=0>(list)",
    ),
}
UNROLLED = {
    "short": counted(3, STATE + ") { d = Identity(c) t = Sin(s) }"),
    "grows": counted(20, STATE + ") { d = Identity(c) t = Concat<axis=0>(s, start) }"),
    "slices_by_the_pass": counted(
        20, STATE + ") { d = Identity(c) a = Unsqueeze(i, first) e = Add(a, single) r = Slice(x, a, e) t = Add(s, r) }"
    ),
    "reads_its_sequence": counted(
        20,
        "(int64 i, bool c, seq(float[?,?]) s) => (bool d, seq(float[?,?]) t)"
        "{ d = Identity(c) end = Constant<value_int=-1>() p = SequenceAt(s, end) q = Sin(p) t = SequenceInsert(s, q) }",
        operands=("list", "n, yes, begun"),
        rest="begun = SequenceConstruct(start) | y = ConcatFromSequence<axis=0>(list)",
    ),
    "ends_by_its_number": counted(50, STATE + ") { end = Constant<value_int=20>() d = Less(i, end) t = Sin(s) }"),
}


@pytest.mark.parametrize("name", [*ROLLED, *UNROLLED])
def test_counted_loop(any_device, name):
    engine = check_model({**ROLLED, **UNROLLED}[name], {"x": X}, any_device)
    assert ("loop" in primitives(engine)) == (name in ROLLED)
    assert name in UNROLLED or len(primitives(engine)) < 12


def until(most, collects):
    body = (
        STATE
        + ", float[?] r" * collects
        + ") { t = Add(s, one) m = ReduceMin<keepdims=0>(t) d = Less(m, goal) r = Squeeze(t, first) }"
    )
    outputs, rest = "y, rows" if collects else "y", "low = ReduceMin<keepdims=0>(x) go = Less(low, goal)"
    limit = f"n = Constant<value_int={most}>()" if most else ""
    return loop_model(
        "float[1,64] x, float goal", outputs, (outputs, ("n" if most else '""') + ", go, x"), body, limit + rest
    )


@pytest.mark.parametrize("collects", [False, True])
@pytest.mark.parametrize("most", [None, 30])
def test_loop_that_tests_data(any_device, most, collects):
    model, x = until(most, collects), np.arange(64, dtype=np.float32)[None]
    engine, session = build(model, any_device), session_of(model)
    assert "loop" in primitives(engine)
    for goal in (7, 1, 45, 7):
        feed = {"x": x, "goal": np.array(goal, np.float32)}
        assert_close(engine.run(feed), session.run(None, feed))
    outputs = engine.run({"x": x, "goal": np.array(-1, np.float32)})
    np.testing.assert_array_equal(outputs["y"], x)
    assert not collects or outputs["rows"].shape == (0, 64)


def test_a_loop_that_never_ends_fails_at_the_limit():
    engine = build(until(None, False), "cpu")
    with pytest.raises(ingot.Error, match="more passes than the limit of 100000"):
        engine.run({"x": np.zeros((1, 64), np.float32), "goal": np.array(np.inf, np.float32)})


def test_a_loop_that_is_counted_first_draws_the_same_numbers_twice(device):
    body = (
        STATE + ", float[?] r) { u = RandomUniformLike(s) t = Add(s, u) m = ReduceMin<keepdims=0>(t) d = Less(m, "
        "goal) r = Squeeze(t, first) }"
    )
    engine = build(loop_model("float[1,64] x, float goal", "y, rows", ("y, rows", '"", yes, x'), body), device)
    for _ in range(5):
        y, rows = engine.run({"x": np.zeros((1, 64), np.float32), "goal": np.array(9, np.float32)}).values()
        assert rows[-2].min() < 9 <= rows[-1].min() == y.min()


@pytest.mark.parametrize("length", [4, 60])
def test_scan_along_any_axes_in_either_direction(any_device, length):
    model = model_bytes(
        f"""(float[5] h, float[{length},5] a, float[5,{length}] b) => (float[5] last, float[?,?] p, float[?,?] q) {{
            last, p, q = Scan<num_scan_inputs=2, scan_input_axes=[0,1], scan_input_directions=[0,1],
                scan_output_axes=[1,0],
                scan_output_directions=[0,1], body = g (float[5] s, float[5] u, float[5] v) => (float[5] t,
                    float[5] m, float[5] k) {{
                    m = Mul(s, u)  k = Add(m, v)  t = Tanh(k)
                }}>(h, a, b)
        }}"""
    )
    engine = check_model(model, {"h": X[0], "a": X[:length], "b": X[:length].T.copy()}, any_device)
    assert ("loop" in primitives(engine)) == (length > 16)


def test_a_loop_is_tuned_saved_profiled_and_run_in_half_precision(any_device):
    model, feed = layer("LSTM", 21, 2, 8, "forward", peepholes=True)
    engine = ingot.load(build(model, any_device, precision="fp16", level=1).to_bytes(), device=any_device)
    assert_close(engine.run(feed), session_of(model).run(None, feed), 5e-3)
    assert all(step["time_us"] > 0 for step in engine.profile(feed)["steps"] if step["primitive"] == "loop")


def test_plans_are_counted_and_bounded_by_their_bytes():
    """Each length has a table of its own, of 16 MB."""
    model = model_bytes(
        """(float[N] x) => (float y) <int64 zero = {0}, int64 one = {1}, int64[1] wide = {4000000}> {
            n = Size(x)  m = Cast<to=1>(n)  size = Squeeze(wide)  steps = Range(zero, size, one)  f = Cast<to=1>(steps)
            table = Add(f, m)  first = ReduceMin<keepdims=0>(x)  at = Cast<to=7>(first)  y = Gather(table, at)
        }"""
    )
    engine, held = build(model, "cpu"), []
    for length in range(1, 16):
        assert engine.run({"x": np.full(length, 7, np.float32)})["y"] == 7 + length
        held.append(engine.memory_bytes >> 20)
    assert 100 < max(held) <= 128 + 16
    assert held[-1] == held[-4]


def test_large_constants_after_a_graph_break_outlive_the_next_shape(monkeypatch, caplog):
    """The last plan's table has 140 MB, which is over the bound for all the plans."""
    model = model_bytes(
        """(float[N] x) => (float[M] y) <int64 zero = {0}, int64 one = {1}, int64 size = {35000000}> {
            steps = Range(zero, size, one)  table = Cast<to=1>(steps)
            found = NonZero(x)  at = Squeeze(found)  y = Gather(table, at)
        }"""
    )
    monkeypatch.setenv("INGOT_PRINT_PLANS", "1")
    engine = build(model, "cpu")
    for length in 3, 4, 3, 4:
        caplog.clear()
        assert engine.run({"x": np.arange(length, dtype=np.float32)})["y"].tolist() == list(range(1, length))
    assert not any(message.startswith("plan:") for message in caplog.messages)


@pytest.mark.parametrize("rows", [-1, 2], ids=["guessed", "guess refused"])
def test_large_weights_after_a_graph_break_are_packed_before_the_first_run(rows):
    weights = np.random.default_rng(0).standard_normal((4096, 2100), np.float32)
    signature = f"(float[20,4096] x, bool[20] keep) => (float[M,2100] y) <int64[2] to = {{{rows}, 4096}}>"
    nodes = "kept = Compress<axis=0>(x, keep)  rows = Reshape(kept, to)  y = MatMul(rows, w)"
    model = onnx.load_from_string(model_bytes(f"{signature} {{ {nodes} }}"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    built, x = build(model.SerializeToString(), "cpu"), np.ones((20, 4096), np.float32)
    for engine in built, ingot.load(built.to_bytes(), device="cpu"):
        assert (engine.describe()["constant_bytes"] >= weights.nbytes) == (rows < 0)
        assert_close(engine.run({"x": x, "keep": np.arange(20) < 2}), [x[:2] @ weights])
        assert engine.describe()["constant_bytes"] < 2 * weights.nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["carries_and_collects", "nested"])
def test_a_counted_loop_follows_moving_tensors_and_can_be_captured(name):
    import torch

    engine, session, stream, graph = (
        build(ROLLED[name], "cuda"),
        session_of(ROLLED[name]),
        torch.cuda.Stream(),
        torch.cuda.CUDAGraph(),
    )
    inputs = [torch.from_numpy(X * scale).cuda() for scale in (1, 0.5, -1)]
    torch.cuda.synchronize()

    def check(outputs, x):
        assert_close({key: y.cpu().numpy() for key, y in outputs.items()}, session.run(None, {"x": x.cpu().numpy()}))

    with torch.cuda.stream(stream):
        for x in inputs:
            check(engine.run({"x": x}), x)
    with torch.cuda.graph(graph, stream=stream):
        outputs = engine.run({"x": inputs[0]})
    inputs[0].copy_(inputs[1])
    graph.replay()
    check(outputs, inputs[1])
