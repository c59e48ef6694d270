"""ingot.torch.export, and its command."""

import importlib
import runpy
import subprocess
import sys
from types import SimpleNamespace

import onnx
import pytest
import torch

import ingot.torch

SOURCE = """
import torch

class Net(torch.nn.Module):
    def __init__(self, width=3, tail=None):
        super().__init__()
        self.linear = torch.nn.Linear(4, width)
        self.gain = tail.params.gain if tail else 1

    def forward(self, x, shift=None):
        y = self.linear(x) * self.gain
        return {"scores": y if shift is None else y + shift}
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The module `network`, in the working folder."""
    (tmp_path / "network.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("network")
    del sys.modules["network"]


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments, status=0):
        given = ["export", "-o", "out/net.onnx", "-i", "x=float32:2x4", *arguments]
        monkeypatch.setattr(sys, "argv", ["ingot.torch", *given])
        with pytest.raises(SystemExit) as stopped:
            runpy.run_module("ingot.torch", run_name="__main__")
        printed = capsys.readouterr().err
        assert stopped.value.code == status, printed
        return printed

    return run


def assert_computes(path, net, rows=2):
    x = torch.randn(rows, 4)
    engine = ingot.build(path, device="cpu", level=0)
    torch.testing.assert_close(list(engine.run({engine.inputs[0].name: x}).values()), list(net(x).values()))


@pytest.mark.parametrize("dynamo", [False, True])
def test_publishes_with_names_axes_and_metadata(dynamo, project, tmp_path):
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for step in (["init", "-q"], ["add", "network.py"], ["commit", "-qm", "Add a network"]):
        subprocess.run([*git, *step], check=True)
    net, names = project.Net(300), {"input_names": ["rows"], "output_names": ["y"]}
    options = {"dynamic_axes": {"rows": {0: "n"}, "y": {0: "n"}}, "opset": 18, "metadata": {"license": "MIT"}}
    path = ingot.torch.export(net, torch.ones(2, 4), tmp_path / "out/net.onnx", dynamo=dynamo, **names, **options)
    assert sorted(file.name for file in path.parent.iterdir()) == ["net.onnx", "net.onnx.data"]
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path)
    values = (*model.graph.input, *model.graph.output)
    assert [(value.name, value.type.tensor_type.shape.dim[0].dim_param) for value in values] == [
        ("rows", "n"),
        ("y", "n"),
    ]
    assert model.opset_import[0].version == 18
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert {("license", "MIT"), ("source_commit", commit)} <= {(each.key, each.value) for each in model.metadata_props}
    assert_computes(path, net, rows=5)


def test_skips_what_is_up_to_date(project, tmp_path):
    net, path = project.Net(300), tmp_path / "net.onnx"

    def is_written(**options):
        before = path.exists() and path.stat().st_ino
        return ingot.torch.export(net, {"x": torch.ones(2, 4)}, path, **options).stat().st_ino != before

    assert [is_written(), is_written(), is_written(clean=True), is_written(opset=17)] == [True, False, True, True]
    net.linear.bias.data += 1
    assert is_written(opset=17)
    (tmp_path / "net.onnx.data").unlink()
    assert is_written(opset=17)
    assert_computes(path, net)


def test_half_precision_leaves_the_module_alone(project, device):
    net, contract = project.Net(), ["x=float16:2x4", "shift=float16:3", "scores=float16:2x3"]
    inputs = torch.ones(2, 4), torch.ones(3)
    path = ingot.torch.export(net, inputs, "net.onnx", precision="fp16", device=device, expect=contract)
    assert [tensor.dtype for tensor in ingot.build(path, level=0).inputs] == ["float16"] * 2
    assert net.linear.weight.dtype == torch.float32 and net.linear.weight.is_cpu and net.training


def test_a_broken_contract_keeps_the_old_model(project):
    path = ingot.torch.export(project.Net(), torch.ones(2, 4), "out/net.onnx")
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    with pytest.raises(ingot.Error, match="scores"):
        ingot.torch.export(project.Net(5), torch.ones(2, 4), path, expect=["x=float32:2x4", "scores=float32:2x3"])
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


@pytest.mark.parametrize("form", ["safetensors", "plain", "nested"])
def test_command_reads_each_form_of_checkpoint(form, project, command):
    net, checkpoint = project.Net(), f"weights.{form}"
    if form == "safetensors":
        pytest.importorskip("safetensors.torch").save_file(net.state_dict(), checkpoint)
    else:
        torch.save({"state_dict": net.state_dict(), "epoch": 3} if form == "nested" else net.state_dict(), checkpoint)
    assert "keys" not in command("network:Net", "--checkpoint", checkpoint)
    assert_computes("out/net.onnx", net)


def test_command_reads_a_config_reports_keys_and_builds(project, command, tmp_path):
    (tmp_path / "net.yaml").write_text("model: {target: network.Net, params: {width: 5, tail: {params: {gain: 2}}}}")
    weight = torch.randn(5, 4)
    torch.save({"linear.weight": weight, "stray": torch.ones(1)}, "weights.pt")
    build = ["--engine", "net.engine", "--build", "shape=x=1x4:2x4:9x4", "--build", "precision=fp32"]
    printed = command("net.yaml", "--checkpoint", "weights.pt", "--dynamic", "x=0", *build)
    assert "1 missing keys: linear.bias" in printed and "1 unexpected keys: stray" in printed
    scores = ingot.load("net.engine").run({"x": torch.eye(5, 4)})["scores"]
    torch.testing.assert_close(scores[:4] - scores[4], 2 * weight.T)


def test_command_reads_a_config_as_omegaconf_does(project, command, tmp_path):
    config = "wide: 5\nlogs: ${now:%Y}\n"
    config += "model: {target: network.Net, params: {width: '${wide}', tail: {params: {gain: 2e-1}}}}"
    (tmp_path / "net.yaml").write_text(config)
    net = project.Net(5, SimpleNamespace(params=SimpleNamespace(gain=0.2)))
    torch.save(net.state_dict(), "weights.pt")
    command("net.yaml", "--checkpoint", "weights.pt")
    assert_computes("out/net.onnx", net)
    (tmp_path / "net.yaml").write_text(config.replace("{wide}", "{narrow}"))
    assert "narrow" in command("net.yaml", status=1)


def test_command_unpickles_only_when_allowed(project, command):
    net = project.Net()
    torch.save(net, "whole.pt")
    assert "--allow-pickle" in command("--checkpoint", "whole.pt", status=1)
    command("--checkpoint", "whole.pt", "--allow-pickle")
    assert_computes("out/net.onnx", net)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "MODULE:FACTORY"),
        (["network:Net", "-i", "shift=3"], 2, "NAME=TYPE:SHAPE"),
        (["network:Net", "-i", "other=float32:3"], 1, "other"),
        (["network:Absent"], 1, "cannot find 'network:Absent'"),
        (["network:Net", "--checkpoint", "absent.pt"], 1, "absent.pt"),
        (["network:Net", "--checkpoint", "network.py"], 1, "network.py"),
        (["network:Net", "--checkpoint", "foreign.pt"], 1, "no weight of this model"),
        (["network:Net", "--dynamic", "y=0"], 1, "no tensor 'y'"),
    ],
)
def test_command_names_what_is_wrong(arguments, status, message, project, command, tmp_path):
    torch.save({"model.linear.bias": torch.ones(3)}, "foreign.pt")
    assert message in command(*arguments, status=status)
    assert not (tmp_path / "out/net.onnx").exists()


@pytest.mark.parametrize("options", [{"is_causal": True}, {"scale": 0.3}])
def test_attention_in_16_bits_keeps_its_type_and_its_exact_scale(options, tmp_path):
    class Attention(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.scaled_dot_product_attention(query=x[0], key=x[1], value=x[2], **options)

    x = torch.randn(3, 1, 2, 40, 128, generator=torch.Generator().manual_seed(0)).half()
    path = ingot.torch.export(Attention(), {"x": x}, tmp_path / "attention.onnx")
    engine = ingot.build(path, device="reference", arch="sm_90")
    assert [step["primitive"] for step in engine.describe()["steps"]] == ["attention"]
    found, expected = engine.run({"x": x})["output"], Attention()(x.float())
    assert found.dtype == torch.float16
    assert (found - expected).norm() < 1.1 * (expected.half() - expected).norm()
