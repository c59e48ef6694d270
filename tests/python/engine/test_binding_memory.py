"""Outputs that share a name or a value. `make test` also runs these, and the package's other tests, under ASan."""

import weakref

import numpy as np
import pytest

import ingot
from command_models import save_model

SIZE = 100_000
LISTS = ["yy", "yyx", "xyx", "xx", "cyc", "ycyxc"]


def model_with(outputs, tmp_path):
    signature = f"(float[{SIZE}] x) => ({', '.join(f'float[{SIZE}] {name}' for name in outputs)})"
    return save_model(tmp_path / "m.onnx", signature, "y = Neg(x)", c=np.full(SIZE, 7, "f"))


def check(results, outputs):
    assert list(results) == list(dict.fromkeys(outputs))
    for name, value in results.items():
        np.testing.assert_array_equal(value, np.full(SIZE, {"x": 1, "y": -1, "c": 7}[name]))


@pytest.mark.parametrize("outputs", LISTS)
def test_outputs_may_repeat_or_be_inputs_or_constants(outputs, device, tmp_path):
    engine = ingot.build(model_with(outputs, tmp_path), device=device)
    for results in [engine.run({"x": np.ones(SIZE, "f")}) for _ in range(3)]:
        check(results, outputs)


@pytest.mark.parametrize("outputs", ["yy", "cyc"])
def test_one_address_serves_every_output_of_its_name(outputs, tmp_path):
    context = ingot.build(model_with(outputs, tmp_path), device="cpu")._native.create_context()
    arrays = {"x": np.ones(SIZE, "f")} | {name: np.zeros(SIZE, "f") for name in outputs}
    for name, array in arrays.items():
        context.set_address(name, array.ctypes.data, False)
    context.enqueue(0, True, lambda *_: pytest.fail("every output has an address"))
    check({name: arrays[name] for name in outputs}, outputs)


def test_a_large_output_is_recycled_only_once_no_view_of_it_is_left(tmp_path):
    size = np.int64([8 << 20])
    model = save_model(tmp_path / "m.onnx", "(float[1] x) => (float[N] y)", "y = Expand(x, size)", size=size)
    engine = ingot.build(model, device="cpu", level=0)
    views = [engine.run({"x": np.float32([value])})["y"][-2:].view(np.uint32) for value in range(3)]
    last = weakref.ref(views[-1].base.base.obj)
    assert [view.view(np.float32).tolist() for view in views] == [[0, 0], [1, 1], [2, 2]]
    del views
    results = [engine.run({"x": np.float32([value])})["y"] for value in (3, 4)]
    assert any(np.shares_memory(result, last()) for result in results)
    assert [(result.min(), result.max()) for result in results] == [(3, 3), (4, 4)]


@pytest.mark.parametrize("target", ["out.npz", "out/"])
def test_the_command_writes_a_repeated_output_once(cli, target, tmp_path):
    np.save(tmp_path / "x.npy", np.ones(SIZE, "f"))
    cli("run", model_with("yyc", tmp_path), "-i", "x.npy", "-o", target, cwd=tmp_path)
    written = (
        np.load(tmp_path / target) if "." in target else {n: np.load(tmp_path / target / f"{n}.npy") for n in "yc"}
    )
    check(written, "yyc")
