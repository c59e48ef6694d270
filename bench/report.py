"""Prints the benchmark's results as tables."""

import math
import statistics
from collections import defaultdict

_MIB = 1 << 20


def _table(header, rows, left=(0,)):
    cells = [header, *rows]
    widths = [max(len(row[column]) for row in cells) for column in range(len(header))]
    for row in cells:
        padded = (cell.ljust(widths[i]) if i in left else cell.rjust(widths[i]) for i, cell in enumerate(row))
        print("  ".join(padded).rstrip())


def _number(value, style, unit=1):
    return "-" if value is None else format(value / unit, style)


def _ratio(theirs, ours):
    return f"{theirs / ours:.2f}x" if theirs and ours else "-"


def worst_output(ours):
    """Ingot's error and PyTorch's on the output that is nearest to its bound, and whether it is within it."""
    if "errors" not in ours:
        return None, None, False
    found = {
        name: max(error, ours.get("errors_after_timing", {}).get(name, 0)) for name, error in ours["errors"].items()
    }
    name = max(found, key=lambda name: found[name] / ours["error_bounds"][name])
    return found[name], ours["torch_errors"][name], found[name] <= ours["error_bounds"][name]


def best_ms(figures):
    """Of a contender's ways to run; NaN if none was timed."""
    return min((figures[key] for key in ("eager_ms", "compiled_ms", "ms") if key in figures), default=math.nan)


def ratios(results):
    """The peer's best time over Ingot's, for each workload that both finished."""
    found = {}
    for name, result in results.items():
        ours, peer = result["ingot"], result.get("torch") or result.get("onnxruntime") or {}
        theirs = best_ms(peer)
        if not math.isnan(theirs) and "ms" in ours and ("failure" not in peer or "compiled_ms" in peer):
            found[name] = theirs / ours["ms"]
    return found


def print_summary(results, on_gpu):
    peers = ["eager ms", "compiled ms", "vs eager", "vs compiled"] if on_gpu else ["ORT ms", "vs ORT"]
    header = ["workload", "type", "Ingot ms", *peers, "error", "PyTorch's", "within", "build s"]
    header += ["MiB", "outputs MiB"]
    rows = []
    for name, result in results.items():
        ours, peer = result["ingot"], result.get("torch") or result.get("onnxruntime") or {}
        times = [peer.get(key) for key in (("eager_ms", "compiled_ms") if on_gpu else ("ms",))]
        error, own, within = worst_output(ours)
        row = [name, ours.get("precision", "-"), *(_number(ms, ".3f") for ms in (ours.get("ms"), *times))]
        row += [_ratio(ms, ours.get("ms")) for ms in times]
        row += [_number(error, ".1e"), _number(own or None, ".1e"), "yes" if within else "NO"]
        row += [_number(ours.get("build_s"), ".1f")]
        row += [_number(ours.get(key), ".1f", _MIB) for key in ("memory_bytes", "output_bytes")]
        if on_gpu:
            row += [_number(peer.get("compiled_memory_bytes"), ".1f", _MIB)]
            row += [_number(ours.get(key), ".0f") for key in ("host_us", "moving_host_us", "queued_host_us")]
        rows.append(row)
    _table(header + (["compiled MiB", "host us", "moving", "queued"] if on_gpu else []), rows)
    if len(found := ratios(results)) > 1:
        mean, lowest, highest = statistics.geometric_mean(found.values()), min(found.values()), max(found.values())
        print(f"Over the peer's best, on {len(found)}: geometric mean {mean:.2f}x, from {lowest:.2f} to {highest:.2f}")
    for name, result in results.items():
        for contender, figures in result.items():
            if "failure" in figures:
                print(f"{name} ({contender}) failed {figures['failure']}")


def print_startup(results):
    columns = {
        "ONNX MiB": ("onnx_mib", ".0f"),
        "build's host MiB": ("build_mib", ".0f"),
        "load s": ("load_s", ".2f"),
        "first run ms": ("first_run_ms", ".1f"),
        "kernels compiled": ("kernels_compiled", ".0f"),
        "tactics timed": ("tactics_timed", ".0f"),
        "new shape ms: median": ("new_shape_median_ms", ".1f"),
        "p95": ("new_shape_p95_ms", ".1f"),
        "max": ("new_shape_max_ms", ".1f"),
    }
    print()
    rows = [
        [name, *(_number(result["ingot"].get(key), style) for key, style in columns.values())]
        for name, result in results.items()
    ]
    _table(["workload", *columns], rows)


def _shape(tensor):
    return "x".join(map(str, tensor["shape"])) or "()"


def _floor_us(step, profile):
    rates = ((step["flops"], profile["peak_flops"] * step["peak_factor"]), (step["bytes"], profile["peak_bytes_per_s"]))
    return 1e6 * max(amount / rate if rate else 0 for amount, rate in rates)


def print_profile(name, profile, limit):
    """One row for each distinct problem, the most costly first."""
    groups, by_tactic = defaultdict(list), defaultdict(float)
    for step in profile["steps"]:
        shapes = f"{' '.join(map(_shape, step['inputs']))} -> {_shape(step['output'])} {step['output']['dtype']}"
        groups[step["primitive"] or step["kind"], step["tactic"], str(step["config"]), shapes].append(step)
        by_tactic[step["tactic"]] += step["time_us"]
    total = sum(by_tactic.values())
    print(f"\n{name}: {len(profile['steps'])} steps, {len(groups)} distinct, {total:.0f} us in all")
    print(", ".join(f"{tactic} {us:.0f}" for tactic, us in sorted(by_tactic.items(), key=lambda item: -item[1])))
    timed = [(sum(step["time_us"] for step in steps), key, steps) for key, steps in groups.items()]
    rows = [
        [
            f"{us:.0f}",
            _number(100 * us / total if total else None, ".1f"),
            str(len(steps)),
            f"{us / len(steps):.1f}",
            f"{_floor_us(steps[0], profile):.1f}",
            *key,
        ]
        for us, key, steps in sorted(timed, key=lambda group: -group[0])[:limit]
    ]
    _table(["us", "%", "count", "each", "floor", "step", "tactic", "config", "shapes"], rows, left=(5, 6, 7, 8))
