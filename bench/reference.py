"""A workload in PyTorch: its fp32 outputs, which judge every other run, and its own error in half precision."""

import copy
import importlib
import math

import torch
from models import NAMES

DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def workload(name):
    if name.lower().endswith(".onnx"):
        return importlib.import_module("bench.upscaler_file").workload(name)
    if name not in NAMES:
        return importlib.import_module("bench.library_models").workload(name)
    return importlib.import_module(f"models.{name}")


def relative_error(actual, expected):
    """Relative L2 distance; infinite if `actual` has another shape or is not finite."""
    expected = torch.as_tensor(expected).double()
    actual = torch.as_tensor(actual).to(expected.device).double()
    if actual.shape != expected.shape or not actual.isfinite().all():
        return math.inf
    return ((actual - expected).norm() / expected.norm()).item()


def errors(actual, expected):
    return {name: relative_error(actual[name], value) for name, value in expected.items()}


def error_bound(precision, torch_error):
    """The most that Ingot may stray from fp32, given PyTorch's own error at that precision."""
    return 1e-4 if precision == "fp32" or torch_error == 0 else 1.5 * torch_error


def resized(tensor, shape):
    """Crops or repeats a tensor to `shape`."""
    for axis, size in enumerate(shape):
        tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
    return tensor


def cast(tensors, precision):
    return {name: x.to(DTYPES[precision]) if x.is_floating_point() else x for name, x in tensors.items()}


def allow_tf32(allowed):
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = allowed


class Reference:
    """The same weights and inputs in every process of one machine. Full sizes live on the GPU where there is one."""

    def __init__(self, name, size):
        self.workload = workload(name)
        self.device = "cuda" if size == "full" and torch.cuda.is_available() else "cpu"
        torch.manual_seed(0)
        allow_tf32(False)  # Some workloads scale their weights by a trial run.
        with torch.device(self.device):
            self.model = self.workload.build(size).requires_grad_(False)
        self.example = {name: x.to(self.device) for name, x in self.workload.inputs(size).items()}

    def inputs(self, shape=None):
        """The example inputs, with the dynamic one brought to `shape`."""
        dynamic = self.workload.DYNAMIC if shape else ()
        return {name: resized(x, shape) if name in dynamic else x for name, x in self.example.items()}

    def named(self, outputs):
        outputs = outputs if isinstance(outputs, tuple | list) else (outputs,)
        return dict(zip(self.workload.OUTPUTS, outputs, strict=True))

    @torch.no_grad()
    def run(self, inputs, precision="fp32"):
        allow_tf32(precision == "tf32")
        dtype = DTYPES[precision]
        model = self.model if dtype == torch.float32 else copy.deepcopy(self.model).to(dtype)
        return self.named(model(*cast(inputs, precision).values()))
