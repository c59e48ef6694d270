"""Times the published architectures by ONNX and by torch.compile(backend="ingot"), on a GPU under a CUDA graph.

Both routes get the same build options. Exports and builds run side by side, and have the card alone to tune and to be
timed. With the --work and --cache of `python -m bench`, its exports and choices are used again. The exit status is 1
if an operator stays in PyTorch, an error passes 1.5 times PyTorch's own, or the back end is over 5% slower than the
engine from ONNX. Both routes of a workload that is too slow are profiled.
"""

import argparse
import json
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

from models.published import MODELS

from bench.names import PREPARATION_S
from bench.published_routes import RATIO_MAX, UNCAPTURED
from bench.report import print_profile
from bench.workers import preload, run_all

_PROFILE_ROWS = 25
_LIBRARIES = (
    *(f"diffusers.models.{kind}" for kind in ("autoencoders", "transformers", "unets")),
    *("ingot.torch._backend", "spandrel", "transformers.modeling_utils"),
)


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
    add("--cache", type=Path, help="a timing cache; default: the user's")
    add("--profile", type=int, default=0, metavar="N", help="profile every workload, and print N rows a route")
    add("--jobs", type=int, help="workers at once, two for each workload; default: all on the GPU, 1 on the CPU")
    add("--time-limit", type=float, default=900, metavar="SECONDS", help="for a workload's export and builds")
    add("--timing-limit", type=float, default=600, metavar="SECONDS", help="for its timing")
    settings = parser.parse_args()
    if unknown := set(settings.names) - MODELS.keys():
        parser.error(f"there is no workload '{min(unknown)}'")
    settings.precision, settings.dynamo = None, False
    settings.jobs = settings.jobs or (2 * len(MODELS) if settings.device == "cuda" else 1)
    return settings


def main() -> int:
    settings = _parse()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    names = sorted(settings.names or MODELS, key=lambda name: -PREPARATION_S.get(name, 0))
    verdicts: dict[str, bool] = {}

    def print_new(results: dict[tuple[str, str], dict[str, Any]]) -> None:
        for (worker, name), figures in results.items():
            if worker == "routes" and name not in verdicts:
                verdicts[name] = passes(name, figures, settings.device == "cuda")
                profiles = figures.pop("profiles", {})
                print(json.dumps({"name": name, **figures, "passed": verdicts[name]}))
                for route, profile in profiles.items():
                    print_profile(f"{name} ({route})", profile, settings.profile or _PROFILE_ROWS)
                sys.stdout.flush()

    tasks = [(worker, name) for name in names for worker in ("export", "routes")]
    with tempfile.TemporaryDirectory() as folder:
        settings.work = (settings.work or Path(folder)).resolve()
        run_all(tasks, settings, "bench.published_routes", preload(_LIBRARIES), print_new)
    return int(not all(verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
