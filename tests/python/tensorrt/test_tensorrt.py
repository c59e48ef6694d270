"""ingot.tensorrt, used as scripts use TensorRT. It builds for the GPU where there is one, so these run on either."""

import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from bench.reference import Reference, error_bound, errors

import ingot
import ingot.tensorrt as trt
from conftest import ROOT
from small_models import AFFINE, NONZERO, RESHAPE, model_bytes

pytestmark = pytest.mark.usefixtures("default_device")


class Recorder(trt.ILogger):
    def __init__(self):
        trt.ILogger.__init__(self)
        self.problems = []

    def log(self, severity, msg):
        if severity <= trt.ILogger.Severity.WARNING:
            self.problems.append((severity, msg))


def parse(model, *profiles, flags=0, logger=None):
    builder = trt.Builder(logger or trt.Logger(trt.Logger.ERROR))
    network, config = builder.create_network(flags), builder.create_builder_config()
    parser = trt.OnnxParser(network, builder.logger)
    parser.set_flag(trt.OnnxParserFlag.NATIVE_INSTANCENORM)
    assert parser.parse(model_bytes(model)) if isinstance(model, str) else parser.parse_from_file(str(model))
    for shapes in profiles:
        profile = builder.create_optimization_profile()
        for name, bounds in shapes.items():
            profile.set_shape(name, *bounds)
        config.add_optimization_profile(profile)
    return builder, network, config


def build(*arguments, **options):
    builder, network, config = parse(*arguments, **options)
    with trt.Runtime(builder.logger) as runtime, builder.build_serialized_network(network, config) as plan:
        return runtime.deserialize_cuda_engine(plan)


def stream_of(device):
    return torch.cuda.current_stream().cuda_stream if device == "cuda" else 0


def infer(context, device, **inputs):
    for name, tensor in inputs.items():
        context.set_input_shape(name, tensor.shape)
        context.set_tensor_address(name, tensor.data_ptr())
    names = [name for name in context.engine if context.engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT]
    outputs = {name: torch.empty(context.get_tensor_shape(name), device=device) for name in names}
    for name, tensor in outputs.items():
        context.set_tensor_address(name, tensor.data_ptr())
    assert context.execute_async_v3(stream_handle=stream_of(device))
    return outputs


SMALL, LARGE = {"x": ((1, 3), (2, 3), (4, 3)), "b": ((3,),) * 3}, {"x": ((8, 3), (8, 3), (9, 3))}


def test_module_names():
    assert [int(part) for part in trt.__version__.split(".")[:3]] == [10, 16, 0] and "ingot" in trt.__version__
    assert trt.nptype(trt.float16) is np.float16 and trt.nptype(trt.bool) is np.bool_
    assert trt.float32 and trt.int64.itemsize == 8 and trt.bfloat16.itemsize == 2
    assert trt.volume(trt.Dims([2, 3, 4])) == 24 and trt.Dims([2, 3]) == (2, 3) and trt.Dims([2, 3])[1:] == (3,)
    assert trt.init_libnvinfer_plugins(None, "")
    assert (trt.Dims2(4, 5), trt.Dims3((1, 2, 3)), trt.Dims4()) == ((4, 5), (1, 2, 3), (0, 0, 0, 0))
    with pytest.raises(ValueError, match="Dims4 takes 4 sizes"):
        trt.Dims4(1, 2)


def test_names_that_we_lack_say_so():
    _, network, config = parse(AFFINE)
    for reach, name in [
        (lambda: trt.IPluginV3, "tensorrt.IPluginV3"),
        (lambda: trt.BuilderFlag.INT4, "BuilderFlag.INT4"),
        (lambda: network.add_convolution_nd, "INetworkDefinition.add_convolution_nd"),
        (lambda: setattr(config, "algorithm_selector", None), "IBuilderConfig.algorithm_selector"),
    ]:
        with pytest.raises(AttributeError, match=f"Ingot.* has no {name}"):
            reach()


def test_network_and_engine_tell_their_tensors():
    _, network, _ = parse(AFFINE)
    x = network.get_input(0)
    assert (network.num_inputs, network.num_outputs, network.get_output(1).name) == (2, 2, "a")
    assert (x.name, x.shape, x.dtype) == ("x", (-1, 3), trt.float32)
    engine = build(AFFINE, SMALL, LARGE)
    assert list(engine) == [engine.get_tensor_name(i) for i in range(engine.num_io_tensors)] == ["x", "b", "y", "a"]
    assert engine.get_tensor_shape("y") == (-1, 3) and engine.get_tensor_dtype("y") == trt.DataType.FLOAT
    assert engine.get_tensor_mode("absent") == trt.TensorIOMode.NONE
    assert engine.num_optimization_profiles == 2
    assert engine.get_tensor_profile_shape("x", 1) == list(LARGE["x"])
    assert ingot.load(engine.serialize()).ranges[0]["x"] == SMALL["x"]


def test_a_refused_shape_makes_the_next_execute_raise(device):
    logger = Recorder()
    context = build(AFFINE, SMALL, LARGE, logger=logger).create_execution_context()
    x, b = torch.rand(9, 3, device=device), torch.rand(3, device=device)
    assert context.infer_shapes() == ["x"]
    kept = infer(context, device, x=x[:4], b=b)
    assert not context.set_input_shape("x", (5, 3))
    assert logger.problems[-1][0] == trt.Logger.ERROR
    with pytest.raises(ingot.Error, match="'x'"):
        context.execute_async_v3(0)
    assert context.set_optimization_profile_async(1, 0) and not context.set_optimization_profile_async(2, 0)
    assert torch.equal(infer(context, device, x=x, b=b)["y"], 2 * x + b)
    assert torch.equal(kept["a"], -x[:4])


def test_execute_v2_and_missing_addresses(device):
    context = build(AFFINE, {"x": ((2, 3),) * 3}).create_execution_context_without_device_memory()
    context.device_memory = torch.empty(context.engine.device_memory_size, device=device).data_ptr()
    x, b, y, a = (torch.rand(shape, device=device) for shape in ((2, 3), (3,), (2, 3), (2, 3)))
    context.set_input_shape("x", x.shape)
    with pytest.raises(ingot.Error, match="'a' has no address"):
        context.execute_v2([x.data_ptr(), b.data_ptr(), y.data_ptr(), 0])
    assert context.execute_v2([tensor.data_ptr() for tensor in (x, b, y, a)])
    assert torch.equal(y, 2 * x + b) and torch.equal(a, -x)


def test_an_input_that_decides_a_shape_may_be_anywhere(device):
    context = build(RESHAPE).create_execution_context()
    assert context.engine.is_shape_inference_io("shape") and not context.engine.is_shape_inference_io("x")
    x = torch.rand(6, device=device)
    for shape in (torch.tensor([2, 3]), torch.tensor([3, 2], device=device)):
        assert torch.equal(infer(context, device, x=x, shape=shape)["y"], x.view(shape.tolist()))


def test_output_allocator(device):
    class Allocator(trt.IOutputAllocator):
        def reallocate_output(self, tensor_name, memory, size, alignment):
            self.memory = torch.empty(size, dtype=torch.uint8, device=device)
            return self.memory.data_ptr()

        def notify_shape(self, tensor_name, shape):
            self.shape = shape

    context, allocator = build(NONZERO).create_execution_context(), Allocator()
    x = torch.tensor([0.0, 5.0, 0.0, 7.0], device=device)
    context.set_input_shape("x", x.shape)
    context.set_tensor_address("x", x.data_ptr())
    assert context.set_output_allocator("y", allocator) and context.execute_async_v3(0)
    assert allocator.shape == context.get_tensor_shape("y") == (1, 2)
    assert allocator.memory.view(torch.int64).tolist() == [1, 3]


def test_flags_become_options(exported):
    model = exported("upscaler_compact")

    def options(*flags, cleared=(), network_flags=0, io_type=None):
        builder, network, config = parse(model.model, model.shapes, flags=network_flags)
        for flag in flags:
            config.set_flag(flag)
        for flag in cleared:
            config.clear_flag(flag)
        if io_type:
            network.get_output(0).dtype = io_type
        config.builder_optimization_level = 0
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, 16 << 30)
        engine = ingot.load(builder.build_serialized_network(network, config))
        return {**engine.describe()["options"], "types": [tensor.dtype for tensor in engine.inputs + engine.outputs]}

    flag, strongly_typed = trt.BuilderFlag, 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    half = options(flag.FP16, flag.OBEY_PRECISION_CONSTRAINTS, io_type=trt.float16)
    assert (half["precision"], half["level"], half["workspace"]) == ("fp16", 0, 16 << 30)
    assert half["types"] == ["float32", "float16"]
    assert options(flag.FP16, flag.BF16)["precision"] == "bf16"
    assert options(flag.FP16, cleared=[flag.TF32], network_flags=strongly_typed)["precision"] == "fp32"


def test_a_build_fills_the_timing_cache_in_place(exported):
    model, logger = exported("upscaler_compact"), Recorder()
    builder, network, config = parse(model.model, model.shapes, logger=logger)
    cache = config.create_timing_cache(b"")
    empty = bytes(cache.serialize())
    assert config.set_timing_cache(cache, ignore_mismatch=False) and config.get_timing_cache() is cache
    assert builder.build_serialized_network(network, config)
    filled = bytes(cache.serialize())
    assert len(filled) > len(empty)

    other = config.create_timing_cache(b"written by something else")
    assert "not an Ingot timing cache" in logger.problems[-1][1] and other.serialize() == empty
    assert other.combine(config.create_timing_cache(memoryview(filled)), True) and other.serialize() == filled
    config.set_timing_cache(other, False)
    assert builder.build_serialized_network(network, config) and other.serialize() == filled


@pytest.mark.parametrize("go_on", [True, False])
def test_progress_monitor(exported, go_on):
    class Monitor(trt.IProgressMonitor):
        def phase_start(self, phase_name, parent_phase, num_steps):
            started.append(phase_name)

        def step_complete(self, phase_name, step):
            assert phase_name == started[-1]
            return go_on

        def phase_finish(self, phase_name):
            finished.append(phase_name)

    model, started, finished = exported("upscaler_compact"), [], []
    builder, network, config = parse(model.model, model.shapes)
    config.progress_monitor = Monitor()
    assert bool(builder.build_serialized_network(network, config)) == go_on
    assert started and started == finished


def test_failures_return_what_scripts_test_for(tmp_path):
    logger = Recorder()
    builder, network, config = parse("(float[1] x) => (float[1] y) { y = com.example.Plugin(x) }", logger=logger)
    assert builder.build_serialized_network(network, config) is None and "Plugin" in logger.problems[-1][1]
    parser = trt.OnnxParser(builder.create_network(), logger)
    assert not parser.parse_from_file(str(tmp_path / "absent.onnx")) and not parser.parse(b"not a model")
    assert parser.num_errors == 2 and "absent.onnx" in str(parser.get_error(0))
    assert trt.Runtime(logger).deserialize_cuda_engine(b"ftrt" + bytes(2000)) is None
    assert "TensorRT" in logger.problems[-1][1]


def test_two_contexts_on_two_threads_agree_with_one(exported, device):
    model = exported("upscaler_span")
    engine = build(model.model, model.shapes)
    images = [torch.rand(1, 3, 16 + 8 * (i % 3), 40, device=device) for i in range(40)]

    def work(part):
        stream = torch.cuda.Stream() if device == "cuda" else None
        with engine.create_execution_context() as context, torch.cuda.stream(stream):
            outputs = [infer(context, device, input=image)["output"] for image in part]
            return [output.cpu() for output in outputs]

    torch.stack([image.sum() for image in images]).cpu()  # the images are ready before other streams read them
    alone = work(images)
    with ThreadPoolExecutor(2) as pool:
        even, odd = pool.map(work, [images[::2], images[1::2]])
    assert all(map(torch.equal, even + odd, alone[::2] + alone[1::2]))


CONVOLUTION = """(float[1, 1, 2, 2] x) => (float[1, 1, 2, 2] y)
    <float[1, 1, 1, 1] w = {2}, float[1] b = {1}, float[1] k = {10}> { c = Conv(x, w, b)  y = Mul(c, k) }"""


def test_layers_can_be_listed_and_kept_in_fp32():
    builder, network, config = parse(CONVOLUTION)
    layers = [(layer.name, layer.type) for layer in network]
    assert layers == [("c", trt.LayerType.CONVOLUTION), ("y", trt.LayerType.ELEMENTWISE)]
    network.get_layer(0).precision = trt.float16
    network.get_layer(1).set_output_type(0, trt.float32)
    config.set_flag(trt.BuilderFlag.FP16)
    config.set_preview_feature(trt.PreviewFeature.PROFILE_SHARING_0806, True)
    config.hardware_compatibility_level = trt.HardwareCompatibilityLevel.AMPERE_PLUS
    assert ingot.load(builder.build_serialized_network(network, config)).describe()["options"]["keep_fp32"] == ["y"]


def test_refitter_changes_contexts_that_exist_and_refuses_what_does_not_fit(device):
    logger = Recorder()
    builder, network, config = parse(CONVOLUTION, logger=logger)
    config.set_flag(trt.BuilderFlag.REFIT)
    engine = builder.build_engine_with_config(network, config)
    context, x, role = engine.create_execution_context(), torch.ones(1, 1, 2, 2, device=device), trt.WeightsRole
    assert engine.refittable and infer(context, device, x=x)["y"].unique().tolist() == [30]

    refitter = trt.Refitter(engine, logger)
    assert refitter.get_all() == (["c", "c", "k"], [role.KERNEL, role.BIAS, role.CONSTANT])
    assert refitter.set_weights("c", role.KERNEL, np.float32([5]))
    assert refitter.set_named_weights("k", trt.Weights(np.float32([100])))
    assert not refitter.set_weights("y", role.BIAS, np.float32([0]))
    assert not refitter.set_named_weights("b", np.float32([0, 0]))
    assert not refitter.set_named_weights("b", np.float16([0]))
    assert len(logger.problems) == 3 and refitter.refit_cuda_engine()
    assert infer(context, device, x=x)["y"].unique().tolist() == [600]


def test_bindings_of_tensorrt_8(device):
    engine = build(AFFINE, SMALL)
    assert [engine.binding_is_input(name) for name in engine] == [True, True, False, False]
    assert (engine.get_binding_shape(0), engine.get_binding_dtype("y")) == ((-1, 3), trt.float32)
    assert (engine.num_bindings, engine.get_binding_index("y"), engine.streamable_weights_size) == (4, 2, 0)
    assert engine.get_profile_shape(0, 0) == engine.get_profile_shape(0, "x") == list(SMALL["x"])
    context = engine.create_execution_context()
    assert context.set_binding_shape(0, (2, 3))
    tensors = [torch.ones(context.get_binding_shape(index), device=device) for index in range(4)]
    assert context.execute_async_v2([tensor.data_ptr() for tensor in tensors], stream_of(device))
    assert tensors[2].tolist() == [[3, 3, 3]] * 2


def run_unchanged(folder, source, *arguments):
    (folder / "script.py").write_text(textwrap.dedent(source))
    command = [sys.executable, "-m", "ingot.tensorrt", folder / "script.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_scripts_run_with_their_own_arguments_and_neighbours(tmp_path):
    (tmp_path / "neighbour.py").write_text("import tensorrt_rtx")
    source = """
        import sys, tensorrt, neighbour
        print(__name__, sys.argv[1:], tensorrt.__name__, neighbour.tensorrt_rtx is tensorrt, "torch" in sys.modules)
        sys.exit(3)
    """
    process = run_unchanged(tmp_path, source, "-m", "--help")
    assert (process.returncode, process.stdout) == (3, "__main__ ['-m', '--help'] ingot.tensorrt True False\n")


def test_child_processes_get_the_stand_in_and_its_version(tmp_path):
    child = "import importlib.metadata, tensorrt; print(tensorrt.__name__, importlib.metadata.version('tensorrt'))"
    source = f"{child}; import subprocess, sys; sys.stdout.flush(); subprocess.run([sys.executable, '-c', {child!r}])"
    assert run_unchanged(tmp_path, source).stdout == "ingot.tensorrt 10.16.0.0\n" * 2


def test_polygraphy(exported, device, tmp_path):
    """Its runner copies through CUDA's runtime, so without a GPU it only builds, saves and loads."""
    pytest.importorskip("polygraphy")
    model = exported("upscaler_compact")
    source = f"""
        import numpy as np
        from polygraphy.backend import trt as pg
        from polygraphy.backend.common import bytes_from_path

        profile = pg.Profile().add("input", *{model.shapes["input"]})
        cache, path = "{tmp_path}/timing.cache", "{tmp_path}/model.engine"
        for _ in range(2):
            config = pg.CreateConfig(fp16=True, profiles=[profile], load_timing_cache=cache)
            engine = pg.engine_from_network(pg.network_from_onnx_path("{model.model}"), config, cache)
        pg.save_engine(engine, path)
        assert list(pg.engine_from_path(path)) == ["input", "output"]
        engine = pg.engine_from_bytes(bytes_from_path(path))
        if {device == "cuda"}:
            with pg.TrtRunner(engine) as runner:
                runner.infer({{"input": np.zeros((1, 3, 16, 16), np.float32)}})
                np.savez("{tmp_path}/outputs.npz", **runner.infer(dict(np.load("{model.model.parent}/inputs.npz"))))
    """
    process = run_unchanged(tmp_path, source)
    assert process.returncode == 0, process.stdout + process.stderr
    direct = ingot.load(tmp_path / "model.engine").run(model.inputs)["output"]
    np.testing.assert_allclose(direct, model.expected["output"], atol=0.05)
    if device == "cuda":
        np.testing.assert_array_equal(np.load(tmp_path / "outputs.npz")["output"], direct)


@pytest.mark.parametrize("size", ["tiny", pytest.param("full", marks=[pytest.mark.gpu, pytest.mark.full])])
def test_example_converts_a_folder(exported, tmp_path, size):
    models = {name: exported(name, size=size) for name in ("upscaler_compact", "upscaler_span", "upscaler_rrdb")}
    for name, model in models.items():
        (tmp_path / f"{name}.onnx").symlink_to(model.model)
    sides = {"tiny": ["16", "32", "96"], "full": ["256", "512", "1280"]}[size]
    subprocess.run(
        [sys.executable, ROOT / "examples" / "convert_upscalers.py", tmp_path, "--sides", *sides], check=True
    )
    assert (tmp_path / "timing.cache").stat().st_size > 100
    for name, model in models.items():
        engine = ingot.load(tmp_path / f"{name}.engine")
        assert engine.describe()["options"]["level"] == 5
        reference = Reference(name, size)
        expected = reference.run(reference.inputs())
        own = errors(reference.run(reference.inputs(), "fp16"), expected)["output"]
        assert errors(engine.run(model.inputs), expected)["output"] <= error_bound("fp16", own)
