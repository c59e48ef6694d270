"""Modules and methods that run on an engine."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ingot._errors import Error
from ingot.torch._engines import Recipe
from ingot.torch._onnx import Exporter
from ingot.torch._runner import Runner
from ingot.torch._shapes import Coverage, Shapes
from ingot.torch._trace import Target


class CompiledModule(torch.nn.Module):
    """What `compile` returns. It shares the module's weights, children and attributes; only calls differ.

    As a proxy, it passes for an instance of the module's class, which is how a pipeline decides what to save.
    """

    _module: torch.nn.Module

    def __init__(self, module: torch.nn.Module, runner: Runner) -> None:
        super().__init__()
        shared = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
        vars(self).update({name: vars(module)[name] for name in shared}, _module=module, forward=runner)
        vars(self)["__module__"] = module.__module__
        del vars(self)["training"]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return vars(self)["_module"].__class__ if "_module" in vars(self) else CompiledModule

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return CompiledModule, (self._module, vars(self)["forward"]), vars(self)

    def __getattr__(self, name: str) -> Any:
        if "_module" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self._module, name, value)


def find_submodule(module: torch.nn.Module, name: str | None) -> torch.nn.Module:
    try:
        return module.get_submodule(name) if name else module
    except AttributeError as error:
        raise Error(f"there is no submodule '{name}': {error}") from None


def compile(
    module: torch.nn.Module,
    path: str | os.PathLike[str],
    *,
    precision: str | None = None,
    shapes: Shapes | None = None,
    pad: Mapping[str, int] | None = None,
    submodule: str | None = None,
    method: str | None = None,
    output_names: Sequence[str] = (),
    device: str | None = None,
    clean: bool = False,
    fallback: bool = False,
    free_weights: bool = False,
    opset: int | None = None,
    dynamo: bool | None = None,
    **options: Any,
) -> torch.nn.Module:
    """Returns a module that runs on the engine at `path`. Its first call builds that, unless it is up to date.

    `shapes` maps an argument's name to one shape or to (min, opt, max), where None for opt means max, and for min opt.
    `pad` maps padded axes to their capacity. With `submodule` or `method`, that part of `module` is replaced in place,
    and `module` is returned. Other keywords go to `ingot.build`. An 8-bit precision is calibrated on the first call,
    unless `samples` lists dicts of tensors by argument name.
    """
    if options.get("samples") is not None:
        options["samples"] = list(options["samples"])
    exporter, not_before = Exporter((), output_names, opset, dynamo), time.time() if clean else 0
    recipe = Recipe(Path(path), Coverage(shapes, pad), exporter, options | {"precision": precision}, not_before)
    part, name = find_submodule(module, submodule), method or ("forward" if submodule else None)
    runner = Runner(Target(part, name), recipe, device, fallback=fallback, free_weights=free_weights)
    if name is None:
        return CompiledModule(module, runner)
    setattr(part, name, runner)
    return module
