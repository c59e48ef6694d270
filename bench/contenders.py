"""Ingot and its peers. Each is a generator of partial results, which pauses at READY until the machine is idle."""

import collections
import contextlib
import gc
import itertools
import logging
import math
import os
import random
import statistics
import time
import warnings
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import ingot
from bench import host_memory, timing
from bench.exports import export
from bench.reference import DTYPES, Reference, allow_tf32, cast, error_bound, errors, resized, workload
from bench.turns import Turn
from bench.workers import READY

# The steps between the sizes that a workload admits along each axis, where they are not 1.
_SHAPE_STEPS = {"video_tokenizer": (1, 1, 8, 16, 16)}
_TIMED_PHASES = ("tuning", "timing whole runs", "checking kernels")
_ATTENTION_KERNELS = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
_USE_THE_DEFAULT_DEVICE = ("hat",)  # for its masks, which a CUDA graph cannot copy from the host
_MEMORY_SHARE = 0.3  # of the card, for one worker's PyTorch; cuDNN's search would otherwise take most of it


def _precision(name, settings):
    return settings.precision or (workload(name).PRECISION if settings.device == "cuda" else "fp32")


def _shape(name, settings):
    for bounds in workload(name).profile(settings.size).values():
        named = dict(zip(("min", "opt", "max"), bounds, strict=True))
        shape = named.get(settings.shape) or tuple(map(int, settings.shape.split("x")))
        return shape if len(shape) == len(bounds[0]) else named["opt"]
    return None


def make_reference(name, settings):
    """On a GPU this also loads PyTorch's libraries, which would take seconds of a turn."""
    if settings.device == "cuda":
        torch.cuda.set_per_process_memory_fraction(_MEMORY_SHARE)
        for dtype in {torch.float32, DTYPES[_precision(name, settings)]}:
            x = torch.ones(8, 8, 8, 8, device="cuda", dtype=dtype)
            torch.nn.functional.conv2d(x @ x, x)
    return Reference(name, settings.size)


@contextlib.contextmanager
def sharing(seat):
    """A turn for PyTorch, which leaves no work queued and no memory cached."""
    with seat.holding(Turn.SHARED):
        yield
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            torch.cuda.empty_cache()


def export_in_turns(name, reference, settings):
    """An export is mostly work for the host, so only the model's own runs take a turn."""
    with contextlib.ExitStack() as hooks, contextlib.ExitStack() as turn:
        if not settings.dynamo:
            model = reference.model
            hooks.enter_context(model.register_forward_pre_hook(lambda *_: turn.enter_context(sharing(settings.seat))))
            hooks.enter_context(model.register_forward_hook(lambda *_: turn.close()))
        return export(name, settings.size, settings.work, settings.dynamo, reference)


def tuning_alone(seat):
    """A build's `progress`: it has the device alone while it times tactics, and leaves it while it compiles."""
    return lambda phase, *_: seat.take(Turn.ALONE if phase in _TIMED_PHASES else Turn.NONE)


def _build(name, model, settings):
    if settings.log:
        settings.log.mkdir(parents=True, exist_ok=True)
        logging.basicConfig(
            filename=settings.log / f"{Path(name).stem}.log", filemode="w", format="%(asctime)s %(message)s"
        )
        logging.getLogger("ingot").setLevel(logging.DEBUG)
    options = {"device": settings.device, "precision": _precision(name, settings), "cache": settings.cache or "none"}
    with settings.seat.holding(Turn.NONE):
        options |= dict(settings.option)
        return ingot.build(model.model, shapes=model.shapes, progress=tuning_alone(settings.seat), **options)


def _new_shape_ms(name, engine, inputs, settings):
    """What each of some random shapes adds to its first run."""
    on_gpu, generator, costs = settings.device == "cuda", random.Random(0), []
    for key, (low, _, high) in workload(name).profile(settings.size).items():
        axes = list(zip(low, high, _SHAPE_STEPS.get(name, [1] * len(low)), strict=True))
        for shape in {
            tuple(generator.randrange(a, b + 1, step) for a, b, step in axes) for _ in range(settings.startup)
        }:
            given = {**inputs, key: resized(inputs[key], shape)}
            first, *later = (timing.wall_ms(lambda given=given: engine.run(given), on_gpu) for _ in range(3))
            costs.append(first - min(later))
    return sorted(costs)


def _startup(name, engine, inputs, settings):
    path = settings.work / f"{Path(name).stem}.engine"
    engine.save(path)
    start = time.perf_counter()
    loaded = ingot.load(path, device=settings.device)
    load_s = time.perf_counter() - start
    first_ms = timing.wall_ms(lambda: loaded.run(inputs), settings.device == "cuda")
    counts = {key: loaded.describe()[key] for key in ("kernels_compiled", "tactics_timed")}
    yield {"load_s": load_s, "first_run_ms": first_ms, "engine_bytes": path.stat().st_size, **counts}
    path.unlink()
    if costs := _new_shape_ms(name, loaded, inputs, settings):
        tail = costs[int(0.95 * len(costs))]
        yield {"new_shape_median_ms": statistics.median(costs), "new_shape_p95_ms": tail, "new_shape_max_ms": costs[-1]}


def _moving_host_us(engine, inputs, in_a_row):
    """With every input and output at another address than in the call before."""
    copies = itertools.cycle([{name: x.clone() for name, x in inputs.items()} for _ in range(2)])
    outputs = collections.deque(maxlen=1)
    return timing.host_us(lambda: outputs.append(engine.run(next(copies))), 31, in_a_row)


def run_ingot(name, settings):
    on_gpu, precision, seat = settings.device == "cuda", _precision(name, settings), settings.seat
    yield {"stage": "exporting", "precision": precision}
    reference = make_reference(name, settings)
    model = export_in_turns(name, reference, settings)
    yield {"stage": "running the reference"}
    inputs = reference.inputs(_shape(name, settings))
    with sharing(seat):
        expected = reference.run(inputs)
        own = (
            errors(reference.run(inputs, precision), expected) if precision != "fp32" else dict.fromkeys(expected, 0.0)
        )
    del reference
    gc.collect()
    torch.cuda.empty_cache()

    bounds = {key: error_bound(precision, error) for key, error in own.items()}
    yield {"stage": "building", "torch_errors": own, "error_bounds": bounds}
    resident, start = host_memory.reset_peak(), seat.clock_s()
    engine = _build(name, model, settings)
    yield {"stage": "running", "build_s": seat.clock_s() - start}
    yield {"build_mib": (host_memory.peak_bytes() - resident) / 2**20, "onnx_mib": model.size_bytes / 2**20}
    inputs = _cast_to_engine(inputs, engine, settings.device)
    with sharing(seat):
        yield {"stage": "timing", "errors": errors(engine.run(inputs), expected)}

    yield READY

    def call():
        return engine.run(inputs)

    yield {"ms": timing.median_ms(call, on_gpu, settings.runs), "errors_after_timing": errors(call(), expected)}
    yield {"memory_bytes": engine.memory_bytes, "output_bytes": sum(output.nbytes for output in call().values())}
    if on_gpu and name not in settings.skips_host_times:
        yield {"host_us": timing.host_us(call, 31), "moving_host_us": _moving_host_us(engine, inputs, 1)}
        yield {"queued_host_us": _moving_host_us(engine, inputs, 10)}
    if settings.profile:
        yield {"stage": "profiling"}
        yield {"profile": engine.profile(inputs)}
    if settings.startup:
        yield {"stage": "loading and trying new shapes"}
        yield from _startup(name, engine, inputs, settings)


def _cast_to_engine(inputs, engine, device):
    return {name: inputs[name].to(device, getattr(torch, dtype)) for name, dtype, _ in engine.inputs}


def _compile_outside_turns(seat):
    """A call that starts PyTorch's compiler gives the device up until the compiled code runs."""
    held = []

    def leave(_):
        held.append(seat.turn)
        seat.take(Turn.NONE)

    torch._dynamo.on_compile_start(leave)
    torch._dynamo.on_compile_end(lambda _: seat.take(held.pop()))


def _time_in_pytorch(calls, runs):
    """The compiled model first. An eager one that is far behind it cannot be the best, and gets three runs."""
    best_ms = math.inf
    for mode, call in reversed(calls.items()):
        graph = timing.captured(call, warm_ups=0)
        ms = timing.median_ms(graph.replay, True, min(runs, 3)) if 1 < best_ms < math.inf else 0
        if ms < 1.2 * best_ms:
            ms = best_ms = timing.median_ms(graph.replay, True, runs)
        yield {f"{mode}_ms": ms}
        del graph


def run_torch(name, settings, convert=lambda model: None):
    """Channels-last, cuDNN autotuned and first for attention, as a CUDA graph; eager, then compiled and frozen."""
    from torch._inductor import config

    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    precision, seat = _precision(name, settings), settings.seat
    yield {"stage": "running eagerly", "version": str(torch.__version__), "gpu": torch.cuda.get_device_name()}
    reference = make_reference(name, settings)
    inputs = reference.inputs(_shape(name, settings))
    with sharing(seat):
        expected = reference.run(inputs)
        model = reference.model.to("cuda", DTYPES[precision])
        convert(model)
        for parameter in model.parameters():
            parameter.data = timing.channels_last(parameter.data)
    allow_tf32(precision == "tf32")
    torch.backends.cudnn.benchmark = config.freezing = True
    arguments = [timing.channels_last(x.cuda()) for x in cast(inputs, precision).values()]
    _compile_outside_turns(seat)

    calls = {}
    for mode in ("eager",) if settings.no_compile else ("eager", "compiled"):
        yield {"stage": f"preparing the {mode} model"}
        start = seat.clock_s()
        runner = torch.compile(model) if mode == "compiled" else model

        def call(runner=runner):
            place = torch.device("cuda") if name in _USE_THE_DEFAULT_DEVICE else contextlib.nullcontext()
            with sdpa_kernel(_ATTENTION_KERNELS, set_priority=True), place:
                return runner(*arguments)

        with sharing(seat):
            found = errors(reference.named(call()), expected)
            yield {f"{mode}_errors": found, f"{mode}_s": seat.clock_s() - start}
            yield {f"{mode}_memory_bytes": timing.torch_peak_bytes(call)}
        calls[mode] = call

    yield {"stage": "timing"}
    yield READY
    yield from _time_in_pytorch(calls, settings.runs)


def run_onnxruntime(name, settings):
    import onnxruntime

    yield {"stage": "exporting", "version": onnxruntime.__version__}
    model = export(name, settings.size, settings.work, settings.dynamo)
    yield {"stage": "making a session"}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(dict(settings.option).get("threads", 0)) or len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(model.model, options, providers=["CPUExecutionProvider"])
    inputs = dict(model.inputs)
    for key in workload(name).DYNAMIC:
        inputs[key] = resized(torch.from_numpy(inputs[key]), _shape(name, settings)).numpy()
    yield READY
    yield {"ms": timing.median_ms(lambda: session.run(None, inputs), False, settings.runs)}
