"""The command's main job, its conventions, and its errors."""

import importlib.util
import json
import os
import pty
import re
import resource
import signal
import subprocess
import zipfile

import numpy as np
import onnx
import pytest
from PIL import Image

from command_models import DEMO, load_picture, noise, only_error, picture_model, save_picture

RANGE = "1x3x8x8:1x3x32x32:1x3x256x320"


@pytest.fixture(scope="module")
def engine(cli, tmp_path_factory):
    path = tmp_path_factory.mktemp("engine") / "up.engine"
    cli("build", DEMO / "upscaler.onnx", "-o", path, "--shape", RANGE, "--level", 0, "--device", "cpu")
    return path


def psnr(picture, truth):
    return 10 * np.log10(255**2 / np.mean((np.asarray(picture, float) - np.asarray(truth, float)) ** 2))


def test_the_demo_beats_bicubic_on_a_picture_it_never_saw(cli, device, tmp_path):
    specification = importlib.util.spec_from_file_location("picture", DEMO / "picture.py")
    picture = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(picture)
    small, truth = picture.draw(), picture.draw(scale=2)
    small.save(tmp_path / "small.png")
    flags = ["--precision", "fp16", "--shape", RANGE, "--device", device]
    built = json.loads(cli("build", DEMO / "upscaler.onnx", "-o", tmp_path / "up.engine", "--json", *flags).stdout)
    cli("run", built["engine"], "-i", tmp_path / "small.png", "-o", tmp_path / "large.png", "--device", device)
    assert built["size_bytes"] == (tmp_path / "up.engine").stat().st_size
    assert (DEMO / "upscaler.onnx").stat().st_size < 300_000
    bicubic = small.resize(truth.size, Image.Resampling.BICUBIC)
    assert psnr(load_picture(tmp_path / "large.png"), truth) > psnr(bicubic, truth) + 3


@pytest.mark.parametrize("name", ["animejanai_compact_2x", "animejanai_span_2x"])
def test_a_trained_upscaler_keeps_the_picture(cli, device, trained_model, name, tmp_path):
    small = load_picture(DEMO / "picture.png")[:49, :71]
    save_picture(tmp_path / "in.png", small)
    cli("run", trained_model(name), "-i", tmp_path / "in.png", "-o", tmp_path / "out.png", "--device", device)
    with Image.open(tmp_path / "out.png") as large:
        assert large.size == (142, 98)
        assert psnr(large.reduce(2), small) > 24


def test_libraries_in_the_current_folder_are_not_loaded(cli, tmp_path):
    (tmp_path / "libm.so.6").write_text("not a library")
    assert cli("--version", cwd=tmp_path).stdout.startswith("ingot ")


def test_version_and_overview(cli):
    assert re.fullmatch(r"ingot \d+\.\d+\.\d+\n", cli("--version").stdout)
    assert "Usage: ingot COMMAND" in cli("--help").stdout
    assert cli(status=2).stdout == ""
    assert cli("help", "run").stdout == cli("run", "-h").stdout


def test_doctor(cli):
    checks = json.loads(cli("doctor", "--json").stdout)["checks"]
    text = cli("doctor").stdout
    assert checks
    assert all(check["name"] in text and (check["found"] or check["remedy"] in text) for check in checks)


def test_bench_times_the_opt_shape_or_the_one_asked_for(cli, device, engine):
    def bench(*flags):
        return json.loads(
            cli("bench", engine, "--device", device, "--runs", 7, "--warm-up", 0, "--json", *flags).stdout
        )

    usual, large = bench(), bench("--shape", "1,3,100,120", "--transfers")
    assert (usual["runs"], usual["device"].split(":")[0]) == (7, device)
    assert 0 < usual["min_ms"] <= usual["median_ms"] <= usual["max_ms"]
    assert [run["inputs"][0]["shape"] for run in (usual, large)] == [[1, 3, 32, 32], [1, 3, 100, 120]]
    assert large["memory_bytes"] > usual["memory_bytes"]
    assert "--shape" in only_error(cli("bench", DEMO / "upscaler.onnx", status=1))


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("frobnicate", "unknown command 'frobnicate'"),
        ("build", "MODEL.onnx"),
        ("build a.onnx b.onnx", "unexpected argument 'b.onnx'"),
        ("build a.onnx --fast", "unknown flag --fast"),
        ("build a.onnx --precision", "needs a value"),
        ("build a.onnx -o --json", "needs a value"),
        ("build a.onnx --json=yes", "takes no value"),
        ("build a.onnx --precision fp12", "fp16"),
        ("build a.onnx --shape 1x3x:2", "1x3x:2"),
        ("build a.onnx --level 9", "5"),
        ("build a.onnx -o a.onnx", "would replace a model"),
        ("build a.onnx -o out/ --name {size}", "{stem}"),
        ("run a.engine -i a.png", "-o FILE"),
        ("run a.engine a.png -o b.png", "follow -i"),
        ("run a.engine -i a.png -o b.png --std 0", "other than zero"),
        ("run a.engine -i a.png -o b.png --mean 1,2", "one for each channel"),
        ("bench a.engine --runs many", "whole number"),
    ],
)
def test_wrong_usage_exits_with_2(cli, words, said, tmp_path):
    process = cli(*words.split(), status=2, cwd=tmp_path)
    assert said in only_error(process)
    assert "--help" in process.stderr
    assert not process.stdout
    assert not list(tmp_path.iterdir())


def write_checkpoint(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", b"\x80\x02}.")


BAD_FILES = {
    "missing": (lambda path, engine: None, "No such file|no such file"),
    "empty": (lambda path, engine: path.write_bytes(b""), "empty"),
    "cut model": (lambda path, engine: path.write_bytes((DEMO / "upscaler.onnx").read_bytes()[:90_000]), "cut"),
    "cut engine": (lambda path, engine: path.write_bytes(engine.read_bytes()[:90_000]), "cut"),
    "TensorRT": (lambda path, engine: path.write_bytes(b"ftrt" + bytes(2000)), "TensorRT"),
    "LFS": (lambda path, engine: path.write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n"), "LFS"),
    "checkpoint": (lambda path, engine: write_checkpoint(path), "PyTorch"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_file_is_named_for_what_it_is(cli, engine, kind, tmp_path):
    write, said = BAD_FILES[kind]
    write(tmp_path / "given.bin", engine)
    before = set(tmp_path.iterdir())
    for words in [["build", "-o", "out.engine"], ["run", "-i", DEMO / "picture.png", "-o", "out.png"], ["inspect"]]:
        error = only_error(cli(*words, "given.bin", status=1, cwd=tmp_path))
        assert error.count("given.bin") == 1, error
        assert re.search(said, error), error
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize(
    ("name", "array", "said"),
    [
        ("image=", np.zeros((1, 3, 8, 8), np.float32), "no input 'image'; the model has 'input'"),
        ("", np.zeros((1, 3, 8, 8), np.int32), "expected float32, but the file holds int32"),
        ("", np.zeros((3, 8, 8), np.float32), "3x8x8"),
        ("", np.zeros((1, 4, 8, 8), np.float32), "1x4x8x8"),
        ("", np.zeros((1, 3, 300, 8), np.float32), "300"),
    ],
)
def test_a_wrong_input_leaves_an_earlier_result_alone(cli, engine, name, array, said, tmp_path):
    np.save(tmp_path / "in.npy", array)
    (tmp_path / "out.npy").write_text("earlier")
    error = only_error(cli("run", engine, "-i", f"{name}in.npy", "-o", "out.npy", status=1, cwd=tmp_path))
    assert said in error
    assert "'input'" in error
    assert (tmp_path / "out.npy").read_text() == "earlier"
    assert len(list(tmp_path.iterdir())) == 2


def test_unsupported_operators_are_listed_at_once(cli, tmp_path):
    model = onnx.load(picture_model(tmp_path / "m.onnx", "a = Relu(x) y = Relu(a)"))
    for node, name in zip(model.graph.node, ["Frobnicate", "Defenestrate"], strict=True):
        node.op_type = name
    onnx.save(model, tmp_path / "m.onnx")
    error = only_error(cli("build", tmp_path / "m.onnx", status=1))
    assert "Frobnicate" in error
    assert "Defenestrate" in error
    assert len(list(tmp_path.iterdir())) == 1


def test_a_write_that_fails_leaves_nothing(cli, engine, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    for words in [["build", engine, "-o", "out.engine"], ["run", engine, "-i", DEMO / "picture.png", "-o", "out.png"]]:
        assert "out." in only_error(cli(*words, "--cache", "none", status=1, cwd=tmp_path, preexec_fn=limit))
    assert "absent" in only_error(cli("build", engine, "-o", "absent/out.engine", status=1, cwd=tmp_path))
    assert not list(tmp_path.iterdir())


def test_ctrl_c_cancels_a_build_that_shows_its_progress(cli, tmp_path):
    screen, terminal = pty.openpty()
    flags = ["-o", tmp_path / "up.engine", "--shape", "1x3x256x256", "--level", "5", "--cache", "none"]
    with subprocess.Popen(
        [cli.path, "build", DEMO / "upscaler.onnx", *flags], stderr=terminal, env={**os.environ, "TERM": "xterm"}
    ) as process:
        os.close(terminal)
        shown = b""
        while not re.search(rb"\[[#-]+\] \d+/\d+", shown):
            shown += os.read(screen, 1024)
        process.send_signal(signal.SIGINT)
    os.close(screen)
    assert process.returncode == -signal.SIGINT
    assert not list(tmp_path.iterdir())


def test_odd_paths_and_an_empty_environment(cli, device, tmp_path):
    folder = tmp_path / "mes modèles 模型 a=b"
    model = picture_model(folder / "Größe 2x.ONNX")
    picture = save_picture(folder / "été (1).PNG", noise(8, 8, 3))
    cli("build", model, "--shape", "1,3,8,8", "--device", device, env={})
    cli("run", folder / "Größe 2x.engine", "-i", picture, "-o", folder / "out 1.PNG", "--device", device, env={})
    np.testing.assert_array_equal(load_picture(folder / "out 1.PNG"), load_picture(picture))


def test_only_verbose_tells_details(cli, tmp_path):
    flags = ["-o", tmp_path / "up.engine", "--shape", "1x3x16x16", "--cache", "none"]
    assert cli("build", DEMO / "upscaler.onnx", *flags).stderr == ""
    assert "conv" in cli("build", DEMO / "upscaler.onnx", *flags, "--verbose").stderr
