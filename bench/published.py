"""Times the published architectures by ONNX and by torch.compile(backend="ingot"), on a GPU under a CUDA graph.

Exports and builds run side by side, and the engines are then timed one at a time. The builds share the card while they
tune; for the best tactics, pass --jobs 1. The exit status is 1 if an operator stays in PyTorch, an error passes 1.5
times PyTorch's own, or the back end is over 5% slower than the engine from ONNX.
"""

import argparse
import json
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

from models.published import MODELS

from bench.published_routes import UNCAPTURED
from bench.workers import run_all

RATIO_MAX = 1.05


def passes(name: str, figures: dict[str, Any], on_gpu: bool) -> bool:
    if "failure" in figures or figures["left"]:
        return False
    fast = not on_gpu or name in UNCAPTURED or figures["backend_ms"] <= RATIO_MAX * figures["onnx_ms"]
    return bool(fast and max(figures["backend_error"], figures["onnx_error"]) <= figures["error_bound"])


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.published", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="WORKLOAD", help=f"default: {', '.join(MODELS)}")
    add("--size", choices=("tiny", "full"), default="full")
    add("--device", choices=("cpu", "cuda"), default="cuda")
    add("--level", type=int, help="the tuning level")
    add("--work", type=Path, metavar="FOLDER", help="where exports are kept; by default they are deleted")
    add("--jobs", type=int, help="workloads at once, two processes each; default: all on the GPU, 1 on the CPU")
    add("--time-limit", type=float, default=900, metavar="SECONDS", help="for a workload's export and builds")
    add("--timing-limit", type=float, default=600, metavar="SECONDS", help="for its timing")
    settings = parser.parse_args()
    if unknown := set(settings.names) - MODELS.keys():
        parser.error(f"there is no workload '{min(unknown)}'")
    settings.jobs = settings.jobs or (len(MODELS) if settings.device == "cuda" else 1)
    return settings


def main() -> int:
    settings = _parse()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with tempfile.TemporaryDirectory() as folder:
        settings.work = (settings.work or Path(folder)).resolve()
        results = run_all([("routes", name) for name in settings.names or MODELS], settings, "bench.published_routes")
    for (_, name), figures in results.items():
        figures["passed"] = passes(name, figures, settings.device == "cuda")
        print(json.dumps({"name": name, **figures}))
    return int(not all(figures["passed"] for figures in results.values()))


if __name__ == "__main__":
    sys.exit(main())
