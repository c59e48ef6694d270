"""The workers of bench.fp8."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from models.published import MODELS, PRECISION
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import ingot.torch
from bench import contenders, fp8_recipe, timing
from bench.fp8 import TRANSFORMERS
from bench.reference import DTYPES, Reference, allow_tf32, cast, relative_error, workload
from bench.turns import Turn
from bench.workers import READY

MEMORY_SHARE = 0.2  # of the card, for one worker's PyTorch; cuDNN would otherwise take most of it as workspace


def _make(name: str) -> tuple[nn.Module, dict[str, Tensor], str]:
    """The model, its inputs and its 16-bit precision: the same in every process."""
    warnings.simplefilter("ignore")
    warnings.simplefilter("always", ingot.IngotWarning)
    torch.set_grad_enabled(False)
    torch.cuda.set_per_process_memory_fraction(MEMORY_SHARE)
    if name not in MODELS:
        reference = Reference(name, "full")
        return reference.model, reference.example, workload(name).PRECISION
    allow_tf32(False)
    torch.manual_seed(0)
    with torch.device("cuda"):
        return *MODELS[name](True), PRECISION[name]


def _joined(outputs: Any) -> Tensor:
    return torch.cat([x.flatten().float() for x in tree_leaves(outputs)])


def run_ingot(name: str, settings: Any) -> Iterator[Any]:
    yield {"stage": "exporting"}
    model, inputs, half = _make(name)
    path = ingot.torch.export(model, tuple(inputs.values()), settings.work / name / "model.onnx", input_names=[*inputs])
    yield {"stage": "simulating"}
    with contenders.sharing(settings.seat):
        expected = _joined(model(*inputs.values()))
        model, inputs = model.to(DTYPES[half]), cast(inputs, half)
        simulated = _joined(fp8_recipe.simulate(lambda: model(*inputs.values())))
        yield {"stage": "building", "simulated_error": relative_error(simulated, expected)}
        model.to("meta")

    mirrored = {key: x.flip(-1) if x.ndim > 2 else x for key, x in inputs.items()}
    options = {"precision": f"{settings.eight_bits}+{half}", "io_type": half, "cache": path.with_suffix(".cache")}
    options |= {"device": "cuda", "samples": [] if name in TRANSFORMERS else [mirrored]}
    with settings.seat.holding(Turn.NONE):
        engine = ingot.build(path, progress=contenders.tuning_alone(settings.seat), **options)
    inputs = {each.name: inputs[each.name] for each in engine.inputs}
    yield {"stage": "timing"}
    yield READY
    yield {"error": relative_error(_joined([*engine.run(inputs).values()]), expected)}
    yield {"ms": timing.median_ms(lambda: engine.run(inputs), True, settings.runs)}
    if settings.profile:
        yield {"profile": engine.profile(inputs)}


class _ScaledLinear(nn.Module):
    """PyTorch's own FP8, with a scale for each row and each column."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        codes, scales = self.quantize(layer.weight)
        self.codes, self.scales, self.bias = nn.Buffer(codes), nn.Buffer(scales.T.contiguous()), layer.bias

    @staticmethod
    def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
        scales = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / 448
        return (x / scales).to(torch.float8_e4m3fn), scales

    def forward(self, x: Tensor) -> Tensor:
        codes, scales = self.quantize(x.flatten(0, -2))
        y = torch._scaled_mm(codes, self.codes.T, scales, self.scales, self.bias, None, x.dtype, use_fast_accum=True)
        return y.unflatten(0, x.shape[:-1])


def _scale_linear_layers(model: nn.Module) -> None:
    for path, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear) and "blocks." in path and "norm" not in path:
            model.set_submodule(path, _ScaledLinear(layer))


run_torch = contenders.run_torch


def run_torch_fp8(name: str, settings: Any) -> Iterator[Any]:
    return run_torch(name, settings, _scale_linear_layers)
