"""The benchmark's pool gives tuning and timing the device alone, whatever order its workers come in."""

import itertools
import time
from types import SimpleNamespace

from bench.turns import Turn
from bench.workers import READY, run_all


def span(seconds):
    start = time.monotonic()
    time.sleep(seconds)
    return start, time.monotonic()


def run_first(name, settings):
    if name == "crowded" and not (settings.work / "tried").exists():
        (settings.work / "tried").touch()
        raise RuntimeError("CUDA out of memory")
    for turn in (Turn.SHARED, Turn.ALONE):
        with settings.seat.holding(turn):
            yield {turn.name: span(0.02)}
    ticks = [span(0.005)[1] for _ in range(150 if name == "slow" else 1)]
    yield READY
    yield {"timed": span(0.03), "ticks": ticks}


run_second = run_first


def test_turns_and_timing(tmp_path):
    tasks = [(each, name) for name in ("slow", "a", "crowded", "b") for each in ("first", "second")]
    settings, counts = SimpleNamespace(work=tmp_path, jobs=4, time_limit=60, timing_limit=60), []
    found = run_all(tasks, settings, __name__, "fork", lambda results: counts.append(len(results)))
    assert list(found) == tasks and not any("failure" in each for each in found.values())
    assert counts[0] == 1 and counts[-1] == len(tasks)

    spans = [(*each[kind], kind) for each in found.values() for kind in ("SHARED", "ALONE", "timed")]
    for a, b in itertools.combinations(sorted(spans), 2):
        assert a[1] <= b[0] or a[2] == b[2] == "SHARED"
    order = [name for _, name in sorted(tasks, key=lambda task: found[task]["timed"])]
    assert order[::2] == order[1::2] and order[0] != "slow"
    start, end = found["second", order[0]]["timed"]
    assert not any(start < tick < end for tick in found["first", "slow"]["ticks"])
