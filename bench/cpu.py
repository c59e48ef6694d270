"""Times Ingot beside ONNX Runtime and OpenVINO on the CPU: fp32, fixed shapes, and the same threads for each.

Each contender runs in a process of its own, and they take turns, so that a change in the machine's load meets all of
them. OpenVINO is left out if it is not installed. The exit status is 1 if Ingot's error passes 1e-4.
"""

import argparse
import importlib.util
import json
import math
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench import BUILD, host_memory

CASES = (
    *("upscaler_compact", "upscaler_span", "upscaler_rrdb", "vae_encoder", "video_tokenizer"),
    *("motion_denoiser", "motion_decoder", "resnet50", "vit_base", "bert_base"),
)
_UPSCALERS = tuple(case for case in CASES if case.startswith("upscaler"))
ERROR_BOUND = 1e-4
_TURN_S = 0.3
_WARM_S = 0.5  # the first runs after a rest are slow, more so on two threads than on one
_LONG_RUN_S = 2.0  # a run that makes that loss negligible
_REST_S = 0.25  # until the last contender's threads have stopped spinning

Arrays = dict[str, Any]
Runner = Callable[[Arrays], list[Any]]


class _Entry(NamedTuple):
    contender: str
    folder: Path
    threads: int


def _ingot(folder: Path, threads: int) -> Runner:
    import ingot

    engine = ingot.load(folder / f"threads{threads}.engine", device="cpu", threads=threads)
    return lambda inputs: list(engine.run(inputs).values())


def _onnxruntime(folder: Path, threads: int) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])
    return lambda inputs: list(session.run(None, inputs))


def _openvino(folder: Path, threads: int) -> Runner:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or the import reports itself to its makers
    import openvino

    # Its default is bf16 where the processor has it.
    options = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(folder / "model.onnx", "CPU", options).create_infer_request()
    return lambda inputs: list(request.infer(inputs, share_inputs=True, share_outputs=True).values())


_CONTENDERS = {"ingot": _ingot, "onnxruntime": _onnxruntime, "openvino": _openvino}


def _build(folder: Path, threads: int, pipe: Connection) -> None:
    import ingot

    start = time.perf_counter()
    engine = ingot.build(folder / "model.onnx", device="cpu", precision="fp32", threads=threads, cache="none")
    engine.save(folder / f"threads{threads}.engine")
    pipe.send({"build_s": time.perf_counter() - start, "build_peak_mib": host_memory.peak_bytes() / 2**20})


def _serve(name: str, folder: Path, threads: int, pipe: Connection) -> None:
    """Sends the times of one turn whenever it is asked to, and at the end its peak memory and error."""
    inputs = dict(np.load(folder / "inputs.npz"))
    run = _CONTENDERS[name](folder, threads)
    start = time.perf_counter()
    run(inputs)
    warm_s = _WARM_S if time.perf_counter() - start < _LONG_RUN_S else 0
    pipe.send(None)
    while pipe.recv():
        warm_at = time.perf_counter() + warm_s
        while time.perf_counter() < warm_at:
            run(inputs)
        times: list[float] = []
        while sum(times) < _TURN_S:
            start = time.perf_counter()
            run(inputs)
            times.append(time.perf_counter() - start)
        pipe.send(times)
    peak = host_memory.peak_bytes() / 2**20
    pairs = zip(run(inputs), np.load(folder / "expected.npz").values(), strict=True)
    errors = [np.linalg.norm((got - right).astype(float)) / np.linalg.norm(right.astype(float)) for got, right in pairs]
    pipe.send({"peak_mib": peak, "error": float(np.max(errors))})


def _start(target: Callable[..., None], *arguments: object) -> Connection:
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=target, args=(*arguments, theirs), daemon=True).start()
    theirs.close()
    return ours


def _export(case: str, side: int, work: Path, pipe: Connection) -> None:
    from bench.cpu_cases import export

    pipe.send(export(case, side, work))


def _measure(entries: dict[str, _Entry], turns: int) -> dict[str, dict[str, float]]:
    ours = {name: entry for name, entry in entries.items() if entry.contender == "ingot"}
    built = {name: _start(_build, entry.folder, entry.threads).recv() for name, entry in ours.items()}
    pipes = {name: _start(_serve, *entry) for name, entry in entries.items()}
    times: dict[str, list[float]] = {name: [] for name in entries}
    for pipe in pipes.values():
        pipe.recv()
    for _ in range(turns):
        for name, pipe in pipes.items():
            time.sleep(_REST_S)
            pipe.send(True)
            times[name] += pipe.recv()
    results = {}
    for name, pipe in pipes.items():
        pipe.send(False)
        results[name] = {"ms": 1e3 * statistics.median(times[name]), "best_ms": 1e3 * min(times[name]), **pipe.recv()}
        results[name] |= built.get(name, {})
    return results


def _row(case: str, results: dict[str, dict[str, float]]) -> str:
    ours, *peers = results.values()
    speed_up = f"{min(peer['ms'] for peer in peers) / ours['ms']:.2f}" if peers else ""
    times = [f"{figures['ms']:.1f}" for figures in results.values()]
    peaks = " / ".join(f"{figures['peak_mib']:.0f}" for figures in results.values())
    return f"| {' | '.join([f'`{case}`', *times, speed_up, format(ours['error'], '.1e'), peaks])} |"


def _scaling_row(case: str, results: dict[str, dict[str, float]], pixel_ratio: float) -> str:
    usual, alone = results["ingot"], results["one thread"]
    cells = [
        f"{usual['ms']:.1f}",
        f"{alone['ms']:.1f}",
        *(f"{alone[key] / usual[key]:.2f}" for key in ("ms", "best_ms")),
    ]
    if large := results.get("large"):
        cells += [f"{large['ms']:.0f}", f"{large['ms'] / usual['ms'] / pixel_ratio:.2f}"]
    return f"| {' | '.join([f'`{case}`', *cells])} |"


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.cpu", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"an upscaler's .onnx file, or (by default all) of {', '.join(CASES)}")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--side", type=int, default=256, help="the height and width of an upscaler's input")
    add("--turns", type=int, default=5, help="timed turns for each contender, each of at least one run")
    add("--no-peer", action="store_true", help="time Ingot alone")
    add(
        "--scaling", action="store_true", help="time upscalers on one thread and at ten times the pixels, not the peers"
    )
    add("--no-large", action="store_true", help="with --scaling, leave out the larger size, which is slow to export")
    add("--json", type=Path, metavar="FILE", help="write all figures there")
    add("--work", type=Path, default=BUILD / "exports", metavar="FOLDER", help="where exports are kept")
    settings = parser.parse_args()
    if unknown := [case for case in settings.cases if case not in CASES and not Path(case).is_file()]:
        parser.error(f"'{unknown[0]}' is neither a file nor one of {', '.join(CASES)}")
    if min(settings.threads, settings.side, settings.turns) < 1:
        parser.error("--threads, --side and --turns take positive numbers")
    if settings.scaling:
        settings.cases = settings.cases or list(_UPSCALERS)
        if others := [case for case in settings.cases if case in CASES and case not in _UPSCALERS]:
            parser.error(f"--scaling takes upscalers, and {others[0]} is none")
    return settings


def main() -> int:
    settings = _parse()
    names = ["ingot"] if settings.no_peer else [name for name in _CONTENDERS if importlib.util.find_spec(name)]
    large_side = round(settings.side * math.sqrt(10))
    columns = [*(f"{name}, ms" for name in names), "Speed-up", "Error", "Peak memory, MiB"]
    if settings.scaling:
        columns = ["ms", "One thread, ms", "Speed-up", "Between best times"]
        columns += [] if settings.no_large else [f"{large_side}x{large_side}, ms", "Time per pixel"]
    print(f"| Model | {' | '.join(columns)} |\n{'| --- ' * (len(columns) + 1)}|")
    results = {}
    for case in settings.cases or CASES:
        folder = _start(_export, case, settings.side, settings.work).recv()
        if settings.scaling:
            usual = _Entry("ingot", folder, settings.threads)
            entries = {"ingot": usual, "one thread": usual._replace(threads=1)}
            if not settings.no_large:
                entries["large"] = usual._replace(folder=_start(_export, case, large_side, settings.work).recv())
            results[case] = _measure(entries, settings.turns)
            print(_scaling_row(Path(case).stem, results[case], (large_side / settings.side) ** 2), flush=True)
        else:
            results[case] = _measure({name: _Entry(name, folder, settings.threads) for name in names}, settings.turns)
            print(_row(Path(case).stem, results[case]), flush=True)
    if settings.json:
        settings.json.write_text(json.dumps(results, indent=1))
    peers = _CONTENDERS.keys() - {"ingot"}
    our_errors = (each["error"] for result in results.values() for name, each in result.items() if name not in peers)
    return 0 if all(error <= ERROR_BOUND for error in our_errors) else 1


if __name__ == "__main__":
    sys.exit(main())
