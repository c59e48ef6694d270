"""BuilderFlag.INT8 and FP8, and calibrators. Where there is a GPU, these build for it and pass its addresses."""

import numpy as np
import pytest
import torch

import ingot
import ingot.tensorrt as trt
from ingot.tensorrt import _calibrator
from layered_models import WIDTH, branches, convolutions, distance, matrix, node, picture, serialized, types_of

pytestmark = pytest.mark.usefixtures("default_device")

SHAPE = (2, 3, 8, 8)
OPEN = convolutions(("batch", 3, "height", "width"))
GAINS = (1, 5, 2)


class Log(trt.ILogger):
    def __init__(self):
        trt.ILogger.__init__(self)
        self.text = ""

    def log(self, severity, msg):
        self.text += f"{msg}\n"


class Calibrator(trt.IInt8EntropyCalibrator2):
    """Gives every batch in the same memory."""

    def __init__(self, device, cache=None, gains=GAINS):
        trt.IInt8EntropyCalibrator2.__init__(self)
        self.cache, self.batches = cache, [gain * picture(gain, SHAPE)["x"] for gain in gains]
        self.memory = torch.empty(SHAPE, device=device)

    def get_batch(self, names):
        assert names == ["x"]
        return [self.memory.copy_(torch.from_numpy(self.batches.pop(0))).data_ptr()] if self.batches else None

    def read_calibration_cache(self):
        return self.cache

    def write_calibration_cache(self, cache):
        self.cache = bytes(cache)


def build(model, calibrator=None, flags=(trt.BuilderFlag.INT8,), opt=SHAPE, change=lambda *_: None):
    """The engine's bytes or None, and the log."""
    builder = trt.Builder(Log())
    network, config = builder.create_network(), builder.create_builder_config()
    assert builder.platform_has_fast_int8 and trt.OnnxParser(network, builder.logger).parse(model)
    if model is OPEN and opt:
        profile = builder.create_optimization_profile()
        profile.set_shape("x", opt, opt, opt)
        config.add_optimization_profile(profile)
    for flag in flags:
        config.set_flag(flag)
    config.builder_optimization_level, config.int8_calibrator = 0, calibrator
    change(builder, network, config)
    return builder.build_serialized_network(network, config), builder.logger.text


def inner_types(plan):
    return list(types_of(ingot.load(plan, device="reference").describe()).values())[1:-1]


def test_batches_calibrate_as_samples_do_and_the_cache_stands_for_them(default_device, monkeypatch):
    calibrator = Calibrator(default_device)
    samples = [{"x": batch} for batch in calibrator.batches]
    plan, _ = build(OPEN, calibrator)
    assert inner_types(plan) == ["int8", "int8"] and calibrator.get_algorithm().name == "ENTROPY_CALIBRATION_2"
    direct = ingot.build(OPEN, precision="int8", level=0, shapes={"x": SHAPE}, samples=samples)
    found = ingot.load(plan).run(samples[1])["y"]
    assert np.array_equal(found, direct.run(samples[1])["y"])
    assert distance(found, ingot.build(OPEN, device="cpu").run(samples[1])["y"]) < 0.05

    cached = Calibrator(default_device, calibrator.cache)
    assert build(OPEN, cached)[0] == plan and len(cached.batches) == len(GAINS)
    monkeypatch.setattr(_calibrator, "_HELD_BYTES_MAX", 1)
    assert np.array_equal(ingot.load(build(OPEN, Calibrator(default_device))[0]).run(samples[1])["y"], found)


def test_batches_have_the_shape_of_the_calibration_profile(default_device):
    def change(builder, network, config):
        profile = builder.create_optimization_profile()
        profile.set_shape("x", (1, 3, 4, 4), SHAPE, (4, 3, 9, 9))
        assert config.set_calibration_profile(profile) and config.get_calibration_profile() is profile

    calibrators = Calibrator(default_device), Calibrator(default_device)
    build(OPEN, calibrators[0])
    assert build(OPEN, calibrators[1], opt=(1, 3, 4, 4), change=change)[0]
    assert calibrators[0].cache == calibrators[1].cache


@pytest.mark.parametrize(
    ("cache", "words", "replaced"),
    [(b"TRT-100300-EntropyCalibration2\nx: 3c010a14\n", "is TensorRT's", False), (b'{"ranges": ["co', "damaged", True)],
)
def test_a_cache_that_is_not_ours_is_passed_over(default_device, cache, words, replaced):
    calibrator = Calibrator(default_device, cache)
    plan, log = build(OPEN, calibrator)
    assert words in log and inner_types(plan) == ["int8", "int8"] and (calibrator.cache != cache) == replaced


def test_without_batches_convolutions_are_not_quantised_and_the_log_says_so(default_device):
    for calibrator in None, Calibrator(default_device, gains=()):
        plan, log = build(OPEN, calibrator)
        assert "for lack of samples" in log and inner_types(plan) == ["bf16", "bf16"]


def test_a_batch_that_cannot_be_read_fails_the_build(default_device):
    plan, log = build(OPEN, Calibrator(default_device), opt=None)
    assert plan is None and "input 'x' has no fixed shape to calibrate at" in log
    calibrator = Calibrator(default_device)
    calibrator.get_batch = lambda names: [0]
    plan, log = build(OPEN, calibrator)
    assert plan is None and "an address for each of ['x']" in log


def test_flags_and_layer_precisions():
    def change(builder, network, config):
        next(layer for layer in network if layer.name == "layer0").precision = trt.float16

    plan, _ = build(branches([1, 1]), flags=(trt.BuilderFlag.FP8, trt.BuilderFlag.FP16), change=change)
    assert inner_types(plan) == ["fp16", "fp8"]


def quantised_model():
    nodes = [node("QuantizeLinear", ["x", "step", "zero"], "q"), node("DequantizeLinear", ["q", "step", "zero"], "a")]
    nodes += [node("DequantizeLinear", ["w", "step", "zero"], "b"), node("MatMul", ["a", "b"], "y")]
    codes = (200 * matrix(np.random.default_rng(0))).astype(np.int8)
    return serialized(nodes, {"step": np.array(0.05), "zero": np.array(0, np.int8), "w": codes}, [24, WIDTH])


def test_a_quantised_model_is_built_as_it_is(default_device, cli, tmp_path):
    calibrator = Calibrator(default_device)
    assert build(quantised_model(), calibrator)[0] == build(quantised_model(), flags=())[0]
    assert len(calibrator.batches) == len(GAINS)
    (tmp_path / "m.onnx").write_bytes(quantised_model())
    cli("trtexec", "--onnx=m.onnx", "--int8", "--saveEngine=m.engine", "--skipInference", cwd=tmp_path)
    assert ingot.load(tmp_path / "m.engine").describe()["options"]["precision"] == "default"


def test_trtexec_reads_the_cache(default_device, cli, tmp_path):
    calibrator = Calibrator(default_device)
    build(OPEN, calibrator)
    (tmp_path / "m.onnx").write_bytes(OPEN)
    flags = ("--onnx=m.onnx", "--int8", "--calib=c", "--shapes=x:1x3x8x8", "--saveEngine=m.engine", "--skipInference")
    for cache, types, words in [(calibrator.cache, "int8", ""), (b"TRT-8601-MinMax\n", "bf16", "is TensorRT's")]:
        (tmp_path / "c").write_bytes(cache)
        assert words in cli("trtexec", *flags, "--builderOptimizationLevel=0", cwd=tmp_path).stderr
        assert inner_types(tmp_path / "m.engine") == [types] * 2
    (tmp_path / "c").write_bytes(calibrator.cache[:20])
    assert "c: not a calibration cache" in cli("trtexec", *flags, cwd=tmp_path, status=1).stderr
