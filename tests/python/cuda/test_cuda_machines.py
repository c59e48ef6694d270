"""Machines as people have them: other cards, older drivers and libraries, and scripts with contexts of their own.

Most tests run a process of their own on the stand-in driver of tests/c/mock, whose kernels do nothing.
"""

import json
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import ingot
from conftest import ROOT
from small_models import model_bytes

PRELUDE = """
import ctypes, warnings, ingot, ingot.tensorrt as trt, numpy as np
cu = ctypes.CDLL("libcuda.so.1")
def trt_engine():
    logger = trt.Logger(trt.Logger.WARNING)
    builder = trt.Builder(logger)
    network, config = builder.create_network(), builder.create_builder_config()
    assert trt.OnnxParser(network, logger).parse_from_file("relu.onnx")
    config.builder_optimization_level = 0
    return trt.Runtime(logger).deserialize_cuda_engine(builder.build_serialized_network(network, config))
"""
RELU = "(float[1024] x) => (float[1024] y) { y = Relu(x) }"
AMPERE = {"architecture": 86, "shared_kib": 99}


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{ROOT / 'src'}", f"-I{ROOT / 'include'}"]
    subprocess.run(["cc", *flags, ROOT / "tests/c/mock/driver.c", "-o", folder / "libcuda.so.1"], check=True)
    return folder


@pytest.fixture
def machine(driver, tmp_path):
    """machine(architecture=86, ...) gives the keywords for a process on that machine. `libraries` come first there."""
    (tmp_path / "relu.onnx").write_bytes(model_bytes(RELU))

    def keywords(*libraries, **card):
        settings = {f"MOCK_{name.upper()}": str(value) for name, value in card.items()}
        search = os.pathsep.join(map(str, [driver, *libraries, os.environ.get("LD_LIBRARY_PATH", driver)]))
        settings |= {"LD_LIBRARY_PATH": search, "INGOT_EXCLUDE_TACTICS": "cudnn.*,cublas.*", "INGOT_ACT_AS": ""}
        return {"env": os.environ | settings | {"INGOT_CACHE": "none"}, "cwd": tmp_path}

    return keywords


def python(program, **keywords):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program)]
    process = subprocess.run(command, capture_output=True, text=True, check=False, **keywords)
    assert process.returncode == 0, process.stderr
    return process


@pytest.mark.parametrize("is_primary", [False, True])
def test_a_script_runs_on_its_current_gpu_and_in_its_context(machine, is_primary):
    program = f"""
        cu.mock_enter.restype = ctypes.c_void_p
        stream = cu.mock_enter(1, {is_primary})
        engine, memory = trt_engine(), np.zeros(4096, "f")
        run, start = engine.create_execution_context(), -memory.ctypes.data % 256 + memory.ctypes.data
        assert run.set_tensor_address("x", start) and run.set_tensor_address("y", start + 4096)
        assert run.execute_async_v3(stream)
        print(engine._native.cuda_device(), *(ingot.build("relu.onnx", device=d).device for d in ("auto", "current")))
    """
    assert python(program, **machine(count=2)).stdout.split() == ["1", "cuda:0", "cuda:1"]


def test_a_context_that_has_ended_is_never_touched(machine):
    program = """
        cu.mock_enter(0, False)
        engine, inputs = ingot.build("relu.onnx", device="cuda"), {"x": np.zeros(1024, "f")}
        engine.run(inputs)
        cu.mock_end_own_context()
        try:
            engine.run(inputs)
        except ingot.Error as error:
            print(error)
        del engine
    """
    assert "CUDA error 709" in python(program, **machine()).stdout


@pytest.mark.gpu
def test_a_context_of_the_callers_may_end_before_the_engine(tmp_path):
    inputs = "float[1,8,18,18] x, float[16,256] w, float[256,16] v, float[1,8,3,3] k"
    graph = f"({inputs}) => (float[1,1,16,16] y) {{ m = MatMul(w, v)  c = Conv(x, k)  y = Add(c, m) }}"
    (tmp_path / "m.onnx").write_bytes(model_bytes(graph))
    program = """
        context = ctypes.c_void_p()
        assert not cu.cuInit(0) and not cu.cuCtxCreate_v2(ctypes.byref(context), 0, 0)
        engine = ingot.build("m.onnx", device="cuda", level=0)
        assert {"cudnn.conv", "cublas.matmul"} <= {step["tactic"] for step in engine.describe()["steps"]}
        assert (engine.run({i.name: np.ones(i.shape, "f") for i in engine.inputs})["y"] == 328).all()
        is_active = ctypes.c_int()
        assert not cu.cuDevicePrimaryCtxGetState(0, ctypes.byref(ctypes.c_uint()), ctypes.byref(is_active))
        assert not is_active.value and not cu.cuCtxDestroy_v2(context)
        del engine
    """
    python(program, cwd=tmp_path)


def test_passing_over_a_gpu_is_said_and_its_addresses_are_refused(machine):
    program = """
        run = trt_engine().create_execution_context()
        assert not run.set_tensor_address("x", 4096) and run.set_tensor_address("x", np.zeros(1024).ctypes.data)
    """
    said = python(program, **machine(architecture=61)).stderr
    assert "using the CPU: Mock GPU is sm_61, older than sm_75" in said
    assert "tensor 'x' is in GPU memory, but the engine runs on the CPU" in said


@pytest.mark.parametrize(("name", "per_cycle"), [("NVIDIA GeForce RTX 4090", 512), ("NVIDIA L40S", 1024)])
def test_the_peak_of_a_geforce_card_is_half(machine, name, per_cycle):
    program = 'print(ingot.build("relu.onnx", level=0).profile({"x": np.zeros(1024, "f")})["peak_flops"])'
    peak = float(python(program, **machine(architecture=89, multiprocessors=128, name=name)).stdout)
    assert peak == pytest.approx(per_cycle * 128 * 1.98e9, rel=1e-3)


def test_an_engine_built_by_architecture_compiles_nothing_on_any_such_card(machine, exported, tmp_path):
    engines = []
    for name in ("upscaler_compact", "motion_decoder"):
        model = exported(name)
        options = {"precision": model.precision, "shapes": model.shapes, "exclude_tactics": "cudnn.*,cublas.*"}
        engines.append(str(tmp_path / f"{name}.engine"))
        ingot.build(model.model, arch="sm_86", level=0, **options).save(engines[-1])
    program = f"print([ingot.load(path).describe()['kernels_compiled'] for path in {engines}])"
    for multiprocessors in (16, 84):
        assert python(program, **machine(multiprocessors=multiprocessors, **AMPERE)).stdout == "[0, 0]\n"


def test_without_nvrtc_a_wrong_kernel_gives_way_to_a_tactic_that_needs_none(cli, machine, tmp_path):
    nodes = "t = Transpose<perm=[0,1,3,2]>(x)  s = MatMul(x, t)  p = Softmax(s)  y = MatMul(p, x)"
    model = model_bytes(f"(float16[1,2,300,64] x) => (float16[1,2,300,64] y) {{ {nodes} }}")
    ingot.build(model, arch="sm_86").save(tmp_path / "attention.engine")
    np.save(tmp_path / "x.npy", np.ones((1, 2, 300, 64), np.float16))
    for major in 12, 13:
        subprocess.run(["cc", "-shared", "-xc", os.devnull, "-o", tmp_path / f"libnvrtc.so.{major}"], check=True)
    said = cli("run", "attention.engine", "-i", "x.npy", "-o", "y.npy", **machine(tmp_path, **AMPERE)).stderr
    assert "wrong numbers" in said and "nvidia-cuda-nvrtc" in said and "slowly on the host" in said
    assert (np.load(tmp_path / "y.npy") == 1).all()


def test_the_doctor_runs_a_kernel(cli, machine):
    checks = json.loads(cli("doctor", "--json", **machine()).stdout)["checks"]
    (kernels,) = (check for check in checks if check["name"] == "GPU kernels")
    assert not kernels["found"] and "did not store its result" in kernels["detail"]


def test_the_doctor_finds_every_tactic_right(cli, device):
    report = json.loads(cli("doctor", "--tactics", "--json", "--device", device).stdout)
    assert not [tactic for tactic in report["tactics"] if tactic["failed"]]
    unchecked = {tactic["name"] for tactic in report["tactics"] if not tactic["checked"]}
    other_cards = {name for name in unchecked if "hopper" in name} or {name for name in unchecked if "mma" in name}
    assert unchecked <= other_cards


@pytest.mark.full
def test_the_doctor_names_tactics_that_are_wrong(cli, machine):
    process = cli("doctor", "--tactics", status=1, **machine(**AMPERE))
    lines = {line.split()[1]: line for line in process.stdout.splitlines() if line.startswith("WRONG")}
    assert "wrong numbers" in lines["cuda.mma_conv"] and "wrong numbers" in lines["cuda.group_norm"]
    assert "INGOT_EXCLUDE_TACTICS" in process.stderr


@pytest.mark.full
@pytest.mark.parametrize(("card", "for_others"), [({}, "cuda.mma_"), (AMPERE, "cuda.hopper_")])
def test_the_doctor_has_a_probe_for_every_tactic(cli, machine, card, for_others):
    report = json.loads(cli("doctor", "--tactics", "--json", status=1, **machine(**card)).stdout)
    assert all(tactic["checked"] or tactic["name"].startswith(for_others) for tactic in report["tactics"])


@pytest.fixture(scope="module")
def nvrtc_12(tmp_path_factory):
    """nvrtc_12("12.8.93") installs NVIDIA's wheel, and gives its folder of libraries."""
    root = tmp_path_factory.mktemp("wheels")

    def install(version):
        if not (root / version).exists():
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--disable-pip-version-check"]
            subprocess.run([*pip, "--target", root / version, f"nvidia-cuda-nvrtc-cu12=={version}"], check=True)
        return root / version / "nvidia/cuda_nvrtc/lib"

    return install


def test_an_older_driver_gets_no_library_for_cuda_13(cli, machine):
    checks = json.loads(cli("doctor", "--json", **machine(version=12040)).stdout)["checks"]
    for check in checks:
        if check["name"] in ("NVRTC", "cuBLASLt"):
            assert check["detail"].startswith("version 12") if check["found"] else "[cuda12]" in check["remedy"]


@pytest.mark.full
@pytest.mark.parametrize("architecture", [103, 121])
def test_an_older_nvrtc_compiles_for_the_cards_family(cli, machine, nvrtc_12, architecture):
    keywords = machine(nvrtc_12("12.8.93"), version=12080, architecture=architecture)
    assert "version 12.8" in cli("doctor", **keywords).stdout
    cli("build", "relu.onnx", "-o", "relu.engine", "--device", "cuda", "--level", "0", **keywords)


@pytest.mark.full
def test_an_nvrtc_too_old_for_the_card_names_its_remedy(cli, machine, nvrtc_12):
    keywords = machine(nvrtc_12("12.0.76"), version=12080, architecture=120)
    said = cli("build", "relu.onnx", "-o", "relu.engine", "--device", "cuda", status=1, **keywords).stderr
    assert "NVRTC 12.0 cannot compile for sm_120" in said and "nvidia-cuda-nvrtc-cu12" in said


@pytest.mark.full
def test_a_newer_wheel_is_taken_over_the_systems_nvrtc(machine, nvrtc_12, build_folder, tmp_path):
    site = tmp_path / "site"
    subprocess.run(["cp", "-rL", build_folder / "python", site], check=True)
    subprocess.run(["install", "-D", build_folder / "libingot.so.0", site / "ingot/lib/libingot.so.0"], check=True)
    (site / "nvidia").symlink_to(nvrtc_12("12.8.93").parent.parent)
    keywords = machine(nvrtc_12("12.0.76"), site / "ingot/lib", version=12080)
    keywords["env"]["PYTHONPATH"] = str(site)
    assert "'version 12.8'" in python("print(ingot.doctor())", **keywords).stdout


@pytest.mark.full
def test_a_kernel_that_does_not_compile_gives_way_to_another(cli, machine, nvrtc_12, exported):
    keywords = machine(nvrtc_12("12.0.76"), version=12080)
    keywords["env"]["INGOT_PREFER_TACTIC"] = "cuda.hopper_few_rows columns=16 splits=2 groups=1"
    flags = ["--device", "cuda", "--level", "0", "--precision", "fp16"]
    said = cli("build", exported("motion_decoder").model, "-o", "m.engine", *flags, **keywords).stderr
    assert "another tactic is taken in place of kernel sm90_skinny_gemm" in said
