"""Times Ingot in FP8 beside PyTorch's best in 16 bits, on a GPU.

Exports and compilations run side by side. Tuning and timing run alone. The exit status is 1 if Ingot fails, or strays
from fp32 over 1.25 times as far as its recipe does when PyTorch simulates it.
"""

import argparse
import json
import math
import signal
import sys
from pathlib import Path

from bench import BUILD, report
from bench.workers import run_all, set_up_inductor

TRANSFORMERS = ("flux_transformer", "wan_transformer")
NAMES = (*TRANSFORMERS, "sdxl_unet", "video_unet", "upscaler_compact", "upscaler_rrdb", "wan_decoder")
ERROR_RATIO_MAX = 1.25


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.fp8", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="WORKLOAD", help=f"default: {', '.join(NAMES)}")
    held = "int8 is held to the error of FP8's recipe"
    add("--precision", dest="eight_bits", choices=("fp8", "int8"), default="fp8", help=held)
    add("--no-torch", action="store_true", help="time Ingot alone")
    add("--profile", type=int, nargs="?", const=40, metavar="ROWS", help="print Ingot's time by distinct problem")
    add("--json", type=Path, metavar="FILE", help="write all figures there")
    add("--work", type=Path, default=BUILD / "exports", metavar="FOLDER", help="where exports and kernels are kept")
    add("--jobs", type=int, default=16, help="workers at once")
    add("--time-limit", type=float, default=900, metavar="SECONDS", help="for a worker's export and build")
    add("--timing-limit", type=float, default=60, metavar="SECONDS", help="for its timing")
    parser.set_defaults(device="cuda", size="full", shape="opt", precision=None, no_compile=False, runs=30)
    settings = parser.parse_args()
    settings.names, settings.work = settings.names or NAMES, settings.work.resolve()
    return settings


def main() -> int:
    settings = _parse()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    peers = () if settings.no_torch else ("torch", "torch_fp8")
    tasks = [(each, name) for name in settings.names for each in ("ingot", *peers[: 1 + (name in TRANSFORMERS)])]
    set_up_inductor(settings)
    results = run_all(tasks, settings, "bench.fp8_contenders")
    if settings.json:
        settings.json.write_text(json.dumps({" ".join(task): figures for task, figures in results.items()}))
    for (_, name), figures in results.items():
        if "profile" in figures:
            report.print_profile(name, figures["profile"], settings.profile)

    print(f"\n| Workload | Ingot, ms | PyTorch, ms | Ratio | PyTorch in FP8, ms | Error | Simulated |\n{'| --- ' * 7}|")
    sound = True
    for name in settings.names:
        ours, half, fp8 = (report.best_ms(results.get((each, name), {})) for each in ("ingot", "torch", "torch_fp8"))
        error, simulated = (results["ingot", name].get(key, math.nan) for key in ("error", "simulated_error"))
        row = f"| `{name}` | {ours:.3g} | {half:.3g} | {half / ours:.2f} | {fp8:.3g} | {error:.2e} | {simulated:.2e} |"
        print(row.replace(" nan ", " "))
        sound &= error <= ERROR_RATIO_MAX * simulated
    return int(not sound)


if __name__ == "__main__":
    sys.exit(main())
