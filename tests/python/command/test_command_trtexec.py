"""`ingot trtexec`, called as scripts call TensorRT's tool."""

import json
import re
import subprocess

import numpy as np
import onnx
import pytest

from command_models import only_error, save_model

BRIEF = ["--duration=0", "--warmUp=0", "--iterations=3"]


@pytest.fixture
def folder(tmp_path):
    signature = "(float[N, 2] a, float[N, 2] b, int32[1] count) => (float[N, 2] y, int32[1] same)"
    model = onnx.load(save_model(tmp_path / "m.onnx", signature, "y = Sub(a, b) same = Identity(count)"))
    model.graph.input[0].name = model.graph.node[0].input[0] = "in:a"
    model.graph.input[1].name = model.graph.node[0].input[1] = "in:b"
    onnx.save(model, tmp_path / "m.onnx")
    return tmp_path


def built(cli, folder, *flags):
    cli("trtexec", "--onnx=m.onnx", "--saveEngine=m.engine", "--skipInference", *flags, cwd=folder)
    return json.loads(cli("inspect", folder / "m.engine", "--json").stdout)


def test_a_link_named_trtexec_builds_and_times_in_an_empty_environment(cli, device, folder):
    (folder / "trtexec").symlink_to(cli.path)
    flags = ["--onnx=m.onnx", "--saveEngine=m.engine", "--timingCacheFile=t.cache", "--fp16", "--useCudaGraph"]
    flags += ["--minShapes=in*:1x2", "--optShapes='in:a':2x2,in:b:2x2", "--maxShapes=*:a:4x2,*:b:4x2"]
    flags += ["--tacticSources=-CUDNN,-CUBLAS", "--explicitBatch", "--avgRuns=5", "--dumpProfile", *BRIEF]
    flags += ["--device=0"] * (device == "cuda")
    process = subprocess.run(
        [folder / "trtexec", *flags], cwd=folder, env={}, capture_output=True, text=True, check=True
    )
    assert process.stdout.splitlines()[-1].startswith("&&&& PASSED")
    assert re.search(r"Throughput: [\d.e+]+ qps\n.*Latency: min = [\d.]+ ms, max = .*percentile\(99%\)", process.stdout)
    assert "of roofline" in process.stdout
    assert (folder / "t.cache").exists()
    ranges = json.loads(cli("inspect", folder / "m.engine", "--json").stdout)["ranges"]
    assert ranges[0]["in:b"] == {"min": [1, 2], "opt": [2, 2], "max": [4, 2]}

    np.float32([5, 6, 7, 8, 9, np.inf]).tofile(folder / "a.bin")
    np.ones(6, np.float32).tofile(folder / "b.bin")
    flags = ["--loadEngine=m.engine", "--loadInputs=in:a:a.bin,in:b:b.bin", "--exportOutput=o.json", *BRIEF]
    process = cli("trtexec", *flags, "--shapes=in*:3x2", "--dumpOutput", "--noDataTransfers", cwd=folder)
    exported = json.loads((folder / "o.json").read_text())
    assert exported[0] == {"name": "y", "dimensions": "3x2", "values": [4, 5, 6, 7, 8, np.inf]}
    assert "4 5 6 7 8 Infinity" in process.stdout
    assert "needs 16 raw bytes" in only_error(cli("trtexec", *flags, cwd=folder, status=1))


@pytest.mark.parametrize(
    ("flags", "option", "value"),
    [
        ("--bf16 --fp16", "precision", "bf16"),
        ("--best", "precision", "fp16"),
        ("--noTF32", "precision", "fp32"),
        ("--stronglyTyped", "precision", "default"),
        ("--memPoolSize=workspace:4096", "workspace", 4 << 30),
        ("--memPoolSize=workspace:1.5G,tacticSharedMem:48K", "workspace", 3 << 29),
        ("--workspace=16", "workspace", 16 << 20),
        ("--builderOptimizationLevel=5", "level", 5),
        ("--fp16 --precisionConstraints=obey --layerPrecisions=*:fp16,y*:fp32,z:fp32,z*:fp16", "keep_fp32", ["y*"]),
    ],
)
def test_flags_become_options(cli, folder, flags, option, value):
    assert built(cli, folder, *flags.split())["options"][option] == value


@pytest.mark.parametrize(
    ("flags", "types"),
    [
        ("--inputIOFormats=fp16:chw --outputIOFormats=fp16:chw,", "float16 float16 int32 float16 int32"),
        ("--inputIOFormats=fp16:chw", "float16 float16 int32 float32 int32"),
        ("--inputIOFormats=fp32:chw,bf16:chw,int32:chw", "float32 bfloat16 int32 float32 int32"),
    ],
)
def test_formats_set_each_tensors_type(cli, folder, flags, types):
    engine = built(cli, folder, "--shapes=in*:2x2", *flags.split())
    assert [tensor["dtype"] for tensor in engine["inputs"] + engine["outputs"]] == types.split()


@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("--int4", "does not quantise"),
        ("--staticPlugins=a.so", "plugins"),
        ("--sparsity=force", "unknown flag --sparsity"),
        ("--inputIOFormats=fp16:hwc8", "TYPE:chw"),
        ("--inputIOFormats=int8:chw", "cannot become int8"),
        ("--inputIOFormats=fp16:chw,fp16:chw", "2 formats for 3 tensors"),
        ("--layerPrecisions=y:int8", "NAME:fp32"),
        ("--minShapes=in*:1x2", "needs all of"),
        ("--shapes=image:1x2", "no input 'image'"),
        ("--memPoolSize=workspace:lots", "MiB"),
        ("--loadEngine=m.engine", "either"),
    ],
)
def test_what_cannot_be_honoured_fails(cli, folder, flag, said):
    process = cli("trtexec", "--onnx=m.onnx", "--saveEngine=m.engine", flag, cwd=folder, status=2)
    assert said in only_error(process)
    assert process.stdout.startswith("&&&& FAILED")
    assert not (folder / "m.engine").exists()
