"""Takes one published architecture through torch.compile(backend="ingot") and through ONNX, in a worker."""

import concurrent.futures
import contextlib
import logging.handlers
import multiprocessing
import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from models.published import MODELS, PRECISION, Made

import ingot.torch
from bench import timing
from bench.reference import DTYPES, allow_tf32, cast, error_bound, relative_error
from bench.workers import READY

MIX_TYPES = ("swinir", "hat", "raft")  # they make masks or coordinates in fp32, and need autocast
UNCAPTURED = ("raft",)  # it copies from the host in each call


def _make(name: str, settings: Any) -> Made:
    """The same weights and inputs in every process."""
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    allow_tf32(False)
    torch.manual_seed(0)
    with torch.device(settings.device):
        return MODELS[name](settings.size == "full")


def _export(name: str, settings: Any, path: Path) -> float:
    """Writes the model, and its fp32 result beside it. Returns the seconds taken."""
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # twelve of these share the card
    start = time.perf_counter()
    model, inputs = _make(name, settings)
    ingot.torch.export(model, tuple(inputs.values()), path, input_names=list(inputs))
    torch.save(model(*inputs.values()), path.with_suffix(".pt"))
    return time.perf_counter() - start


def _compile(call: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, list[str]]:
    """The first call's result, and what did not reach an engine."""
    notices = logging.handlers.BufferingHandler(1000)
    logging.getLogger("ingot").addHandler(notices)
    result = call()
    logging.getLogger("ingot").removeHandler(notices)
    left = [record.getMessage() for record in notices.buffer if "stay in PyTorch" in record.getMessage()]
    return result, left + ["Dynamo broke the graph"] * bool(torch._dynamo.utils.counters["graph_break"])


def _best_ms(calls: Sequence[Callable[[], object]], on_gpu: bool) -> list[float]:
    """Each call's lower median of two, taken in turn so that neither always meets the warmer card."""
    rounds = [[timing.median_ms(call, on_gpu, 15 if on_gpu else 2) for call in calls] for _ in range(2)]
    return list(map(min, *rounds))


def run_routes(name: str, settings: Any) -> Iterator[Any]:
    on_gpu, path = settings.device == "cuda", settings.work / name / "model.onnx"
    precision = PRECISION[name] if on_gpu else "fp32"
    exporter = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    exported = exporter.submit(_export, name, settings, path)
    exporter.shutdown(wait=False)

    yield {"stage": "running eagerly"}
    model, inputs = _make(name, settings)
    model, inputs = model.to(DTYPES[precision]), cast(inputs, precision)
    mixes = on_gpu and name in MIX_TYPES

    def call(runner: Callable[..., torch.Tensor]) -> torch.Tensor:
        with torch.autocast("cuda", DTYPES[precision], cache_enabled=False) if mixes else contextlib.nullcontext():
            return runner(*inputs.values())

    eager = call(model)
    torch.cuda.empty_cache()

    yield {"stage": "compiling"}
    fast, start = torch.compile(model, backend="ingot", options={"level": settings.level}), time.perf_counter()
    found, left = _compile(lambda: call(fast))
    yield {"stage": "exporting", "backend_first_s": time.perf_counter() - start, "left": left}
    yield {"export_s": exported.result()}
    expected = torch.load(path.with_suffix(".pt"))
    yield {"error_bound": error_bound(precision, relative_error(eager, expected))}
    yield {"stage": "building", "backend_error": relative_error(found, expected)}

    start = time.perf_counter()
    engine = ingot.build(path, device=settings.device, precision=precision, io_type=precision, level=settings.level)
    given = {each.name: inputs[each.name] for each in engine.inputs}
    yield {"stage": "capturing", "onnx_build_s": time.perf_counter() - start}
    yield {"onnx_error": relative_error(*engine.run(given).values(), expected)}
    calls = [lambda: call(fast), lambda: engine.run(given)]
    if on_gpu:
        calls = [calls[0] if name in UNCAPTURED else timing.captured(calls[0]).replay, timing.captured(calls[1]).replay]

    yield {"stage": "timing"}
    yield READY
    yield dict(zip(("backend_ms", "onnx_ms"), _best_ms(calls, on_gpu), strict=True))
