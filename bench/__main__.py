"""Times Ingot beside PyTorch on a GPU, or beside ONNX Runtime on the CPU.

Exports and compilations run side by side, and so slow the builds: for build times, pass --jobs 1. Tuning and timing
have the device alone. The exit status is 1 if Ingot fails on a workload or strays past its error bound.
"""

import argparse
import json
import os
import re
import signal
import sys
from pathlib import Path

from models import NAMES

from bench import BUILD, report
from bench.names import ALL, PREPARATION_S
from bench.workers import preload, run_all, set_up_inductor

_LIBRARIES = (
    "diffusers.models.autoencoders",
    "diffusers.models.transformers",
    "diffusers.models.unets",
    "spandrel",
    "torch._inductor.compile_fx",
    "transformers.modeling_utils",
)


def _checked(pattern, hint, convert=str):
    def check(text):
        if not re.fullmatch(pattern, text):
            raise argparse.ArgumentTypeError(f"'{text}' is not {hint}")
        return convert(text)

    return check


def _named(part, among_all):
    """A part of a name means the default workloads that have it, or failing those the others."""
    names = [part] if part in ALL else [name for name in ALL if part in name]
    return names if among_all else [name for name in names if name in NAMES] or names


def _parse():
    count = _checked(r"[1-9]\d*", "a positive number", int)
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add, everything = parser.add_argument, ", ".join(NAMES)
    add("names", nargs="*", metavar="WORKLOAD", help=f"part of a name, or an upscaler's file; default: {everything}")
    add("--all", action="store_true", help=f"add {', '.join(name for name in ALL if name not in NAMES)}")
    add("--device", choices=("cpu", "cuda"), help="default: the GPU where there is one")
    add("--size", choices=("tiny", "full"), default="full")
    add("--precision", choices=("fp32", "tf32", "fp16", "bf16"), help="default: the workload's; fp32 on the CPU")
    shape = _checked(r"min|opt|max|\d+(x\d+)*", "min, opt, max or a shape such as 1x3x720x1280")
    add("--shape", type=shape, default="opt", help="min, opt, max or 1x3x720x1280, for dynamic inputs of that rank")
    add("--dynamo", action="store_true", help="use the torch.export-based exporter")
    option = _checked(r".+=.*", "KEY=VALUE", lambda text: tuple(text.split("=", 1)))
    add("--option", type=option, action="append", default=[], metavar="KEY=VALUE", help="a build option, as level=5")
    add("--cache", type=Path, help="a timing cache; by default builds are cold")
    add("--no-torch", "--no-peer", dest="no_peer", action="store_true", help="time Ingot alone")
    add("--no-compile", action="store_true", help="leave torch.compile out")
    add("--profile", type=count, nargs="?", const=40, metavar="ROWS", help="print Ingot's time by distinct problem")
    add("--startup", type=count, nargs="?", const=10, metavar="SHAPES", help="time loading, and that many new shapes")
    add("--log", type=Path, metavar="FOLDER", help="write the tuner's detailed log for each workload there")
    add("--json", nargs="?", const="-", metavar="FILE", help="write all figures to FILE, or print them alone")
    add("--work", type=Path, default=BUILD / "exports", metavar="FOLDER", help="where exports are kept")
    add("--runs", type=count, help="timed runs; default: 30 on the GPU, 5 on the CPU")
    add("--jobs", type=count, help="workers at once; default: one for each core on the GPU, 1 on the CPU")
    add("--time-limit", type=float, default=600, metavar="SECONDS", help="for a worker's export, build and check")
    add("--timing-limit", type=float, metavar="SECONDS", help="for its timing; default: 60 on the GPU, 3600 on the CPU")
    settings = parser.parse_args()
    files = [name for name in settings.names if name.lower().endswith(".onnx")]
    parts = [part for part in settings.names if part not in files] or [""] * (settings.all or not files)
    found = {part: _named(part, settings.all) for part in parts}
    if unknown := [part for part, names in found.items() if not names]:
        parser.error(f"no workload is named like '{unknown[0]}'; there are {', '.join(ALL)}")
    settings.names = [name for name in ALL if any(name in names for names in found.values())] + files
    settings.skips_host_times = [name for name in ALL if settings.all or name not in NAMES]
    settings.device = settings.device or ("cuda" if any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg"))) else "cpu")
    on_gpu = settings.device == "cuda"
    if files and not on_gpu:
        parser.error("on the CPU, time a file with python -m bench.cpu")
    settings.runs = settings.runs or (30 if on_gpu else 5)
    settings.jobs = settings.jobs or (len(os.sched_getaffinity(0)) if on_gpu else 1)
    settings.timing_limit = settings.timing_limit or (60 if on_gpu else 3600)
    settings.work = settings.work.resolve()
    return settings


def _preload(settings):
    set_up_inductor(settings)
    from_libraries = any(name in ALL and name not in NAMES for name in settings.names)
    return preload(["bench.contenders", *(_LIBRARIES if from_libraries else ())])


def _by_workload(found, names, contenders):
    started = [name for name in names if ("ingot", name) in found]
    return {Path(name).stem: {each: found.get((each, name), {}) for each in contenders} for name in started}


def main():
    settings = _parse()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    on_gpu = settings.device == "cuda"
    contenders = ["ingot"] + ([] if settings.no_peer else ["torch" if on_gpu else "onnxruntime"])

    def save(found):
        if settings.json and settings.json != "-":
            Path(settings.json).write_text(json.dumps(_by_workload(found, settings.names, contenders), indent=1))

    longest_first = sorted(settings.names, key=lambda name: -PREPARATION_S.get(name, 0))
    tasks = [(contender, name) for name in longest_first for contender in contenders]
    found = run_all(tasks, settings, start_method=_preload(settings), on_result=save)
    results = _by_workload(found, settings.names, contenders)

    if settings.json == "-":
        print(json.dumps(results, indent=1))
    else:
        for name, result in results.items():
            if "profile" in result["ingot"]:
                report.print_profile(name, result["ingot"]["profile"], settings.profile)
        print()
        report.print_summary(results, on_gpu)
        if settings.startup:
            report.print_startup(results)
    ours = [result["ingot"] for result in results.values()]
    return 0 if all("failure" not in figures and report.worst_output(figures)[2] for figures in ours) else 1


if __name__ == "__main__":
    sys.exit(main())
