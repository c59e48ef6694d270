"""The commands, on engines in fp8 and int8."""

import json

import numpy as np
import pytest
from PIL import Image

import ingot
from layered_models import branches, convolutions, distance, picture, rows, types_of

each_precision = pytest.mark.parametrize("precision", ["fp8", "int8"])


@pytest.fixture(params=["reference", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    return ("--device", request.param)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "convs.onnx").write_bytes(convolutions((1, 3, "height", "width")))
    (tmp_path / "linear.onnx").write_bytes(branches([0.01, 1, 0.01]))
    np.save(tmp_path / "rows.npy", rows(0)["x"])
    (tmp_path / "pictures").mkdir()
    for seed in range(2):
        pixels = 255 * picture(seed, (9 + seed, 12, 3))["x"]
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "pictures" / f"{seed}.png")
    return tmp_path


@each_precision
def test_pictures_calibrate_an_engine_that_every_command_takes(cli, folder, where, precision):
    flags = ("--precision", precision, "--shape", "1x3x8x8", "--level", "0", *where)
    built = cli("build", "convs.onnx", *flags, "-i", "pictures", cwd=folder)
    for listing in built.stdout, cli("inspect", "convs.engine", *where, cwd=folder).stdout:
        assert f"Layers: 2 in bf16, 2 in {precision}\n" in listing
        assert [precision, "conv", "conv1"] in [line.split() for line in listing.splitlines()]
    assert not built.stderr
    np.save(folder / "x.npy", picture(5)["x"])
    cli("run", "convs.engine", "-i", "x.npy", "-o", "y.npy", *where, cwd=folder)
    error = distance(np.load(folder / "y.npy"), ingot.build(folder / "convs.onnx", device="cpu").run(picture(5))["y"])
    checked = cli("verify", "convs.engine", "--model", "convs.onnx", "-i", "x.npy", "--json", *where, cwd=folder)
    report = json.loads(checked.stdout)
    assert 0.01 < error < report["max_error"] == 0.2
    assert report["samples"][0]["outputs"][0]["error"] == pytest.approx(error, rel=1e-2)
    assert "rounded weights" in cli("verify", "convs.engine", *where, cwd=folder).stderr
    assert json.loads(cli("bench", "convs.engine", "--duration", "0", "--json", *where, cwd=folder).stdout)


@each_precision
@pytest.mark.parametrize(("model", "samples"), [("linear.onnx", "rows.npy"), ("convs.onnx", "pictures")])
def test_a_miss_is_put_down_to_the_8_bits(cli, folder, where, precision, model, samples):
    cli("build", model, "-o", "m.engine", "--precision", precision, "--level", "0", "-i", samples, *where, cwd=folder)
    missed = cli(
        "verify", "m.engine", "--model", model, "-i", samples, "--max-error", "2e-3", *where, cwd=folder, status=1
    )
    assert "MISS y" in missed.stdout and "8 bits" in missed.stdout


def test_max_error_reports_each_layer_and_the_error(cli, folder, where):
    flags = ("linear.onnx", "--precision", "fp8+fp16", "--level", "0", "-i", "rows.npy", "--max-error", "5e-3", *where)
    report = json.loads(cli("build", *flags, "--json", cwd=folder).stdout)
    assert list(types_of(report).values()) == ["fp16", "fp8", "fp16", "fp8", "fp16"]
    assert (report["kept_half"], report["kept_fp32"], report["precision"]) == (["layer1"], [], "fp8+fp16")
    assert 1e-4 < report["error"] <= 5e-3
    assert "with 1 layer kept from 8 bits and 0 nodes kept in fp32" in cli("build", *flags, cwd=folder).stdout


def test_keep_half_and_the_notices(cli, folder):
    flags = ("--precision", "fp8", "--device", "reference", "--json")
    report = json.loads(cli("build", "linear.onnx", *flags, "--keep-half", "layer[01]", cwd=folder).stdout)
    assert list(types_of(report).values()) == ["bf16", "bf16", "bf16", "fp8", "bf16"]
    unsampled = cli("build", "convs.onnx", *flags, "--shape", "1x3x8x8", cwd=folder)
    assert unsampled.stderr.count("such as 'conv0' stay in 16 bits for lack of samples") == 1
    older = cli("build", "convs.onnx", *flags, "--arch", "sm_86", "-i", "pictures", cwd=folder)
    assert older.stderr.count("no fast path for fp8") == 1


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (("convs.onnx", "--precision", "fp16", "-i", "pictures"), 2, "--max-error, or for --precision fp8 or int8"),
        ((".", "--precision", "int8", "-i", "pictures"), 2, "one model, not a folder"),
        (("convs.onnx", "--precision", "int8", "-i", "rows.npy"), 1, "rows.npy"),
        (("convs.onnx", "--precision", "int8", "-i", "absent.png"), 1, "absent.png"),
    ],
)
def test_wrong_samples_are_explained_and_nothing_is_written(cli, folder, arguments, status, words):
    assert words in cli("build", *arguments, "--device", "cpu", cwd=folder, status=status).stderr
    assert not list(folder.glob("*.engine"))


@pytest.mark.parametrize(
    ("flags", "precision", "inner"),
    [
        ("--int8", "int8", ["int8"] * 3),
        ("--int8 --fp8 --best", "int8+fp16", ["int8"] * 3),
        ("--int8 --bf16 --layerPrecisions=layer*:int8,layer1:bf16", "int8+bf16", ["int8", "bf16", "int8"]),
        ("--fp8 --fp16", "fp8+fp16", ["fp8"] * 3),
        ("--int8 --stronglyTyped", "default", []),
    ],
)
def test_trtexec_flags(cli, folder, flags, precision, inner):
    fast = ("--skipInference", "--builderOptimizationLevel=0")
    cli("trtexec", "--onnx=linear.onnx", "--saveEngine=m.engine", *fast, *flags.split(), cwd=folder)
    described = ingot.load(folder / "m.engine", device="reference").describe()
    assert described["options"]["precision"] == precision and list(types_of(described).values())[1:-1] == inner
