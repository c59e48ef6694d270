"""The workers of bench.published: one exports an architecture, and one builds and times it by both routes."""

import contextlib
import logging.handlers
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from models.published import PRECISION

import ingot
from bench import timing
from bench.contenders import export_in_turns, make_reference, sharing, tuning_alone
from bench.exports import export
from bench.reference import DTYPES, cast, error_bound, relative_error
from bench.turns import Turn
from bench.workers import READY

MIX_TYPES = ("swinir", "hat", "raft")  # they make masks or coordinates in fp32, and need autocast
UNCAPTURED = ("raft",)  # it copies from the host in each call
RATIO_MAX = 1.05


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


def _profile(call: Callable[[], object]) -> dict[str, Any]:
    """One profile of every engine that the call runs."""
    with mock.patch.object(ingot.Engine, "run", autospec=True, side_effect=ingot.Engine.run) as run:
        call()
    profiles = [ingot.Engine.profile(*each.args) for each in run.call_args_list]
    return profiles[0] | {"steps": [step for profile in profiles for step in profile["steps"]]}


def run_export(name: str, settings: Any) -> Iterator[Any]:
    yield {"stage": "exporting"}
    export_in_turns(name, make_reference(name, settings), settings)


def run_routes(name: str, settings: Any) -> Iterator[Any]:
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    on_gpu, seat = settings.device == "cuda", settings.seat
    precision = PRECISION[name] if on_gpu else "fp32"
    options = {"precision": precision, "level": settings.level, "cache": settings.cache, "progress": tuning_alone(seat)}

    yield {"stage": "running eagerly"}
    reference = make_reference(name, settings)
    model = reference.model.net.to(settings.device, DTYPES[precision])
    inputs = cast({key: x.to(settings.device) for key, x in reference.example.items()}, precision)
    mixes = on_gpu and name in MIX_TYPES

    def call(runner: Callable[..., torch.Tensor]) -> torch.Tensor:
        with torch.autocast("cuda", DTYPES[precision], cache_enabled=False) if mixes else contextlib.nullcontext():
            return runner(*inputs.values())

    with sharing(seat):
        eager = call(model)

    yield {"stage": "compiling"}
    fast, start = torch.compile(model, backend="ingot", options=options), seat.clock_s()
    with seat.holding(Turn.NONE):
        found, left = _compile(lambda: call(fast))
    yield {"stage": "waiting for the export", "backend_first_s": seat.clock_s() - start, "left": left}
    exported = export(name, settings.size, settings.work)
    expected = exported.expected["output"]
    yield {"error_bound": error_bound(precision, relative_error(eager, expected))}
    yield {"stage": "building", "backend_error": relative_error(found, expected)}

    start = seat.clock_s()
    with seat.holding(Turn.NONE):
        engine = ingot.build(exported.model, device=settings.device, io_type=precision, **options)
    given = {each.name: inputs[each.name] for each in engine.inputs}
    yield {"stage": "capturing", "onnx_build_s": seat.clock_s() - start}
    calls: list[Callable[[], object]] = [lambda: call(fast), lambda: engine.run(given)]
    with sharing(seat):
        yield {"onnx_error": relative_error(*engine.run(given).values(), expected)}
        if on_gpu:
            calls[0] = calls[0] if name in UNCAPTURED else timing.captured(calls[0], warm_ups=1).replay
            calls[1] = timing.captured(calls[1], warm_ups=0).replay

    yield {"stage": "timing"}
    yield READY
    backend_ms, onnx_ms = _best_ms(calls, on_gpu)
    yield {"backend_ms": backend_ms, "onnx_ms": onnx_ms}
    if settings.profile or (on_gpu and backend_ms > RATIO_MAX * onnx_ms):
        yield {"stage": "profiling"}
        yield {"profiles": {"backend": _profile(lambda: call(fast)), "onnx": engine.profile(given)}}
