"""How every contender is timed and its memory measured."""

import itertools
import statistics
import time

import torch


def wall_ms(call, on_gpu):
    """One call, from an idle device until it is idle again."""
    if on_gpu:
        torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    if on_gpu:
        torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start)


def median_ms(call, on_gpu, runs):
    """The median of `runs` calls made back to back, after a tenth of a second of them to warm up."""
    warm = time.perf_counter() + 0.1
    while time.perf_counter() < warm:
        wall_ms(call, on_gpu)
    if not on_gpu:
        return statistics.median(wall_ms(call, on_gpu) for _ in range(runs))
    events = [torch.cuda.Event(enable_timing=True) for _ in range(runs + 1)]
    for event in events:
        call()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(before.elapsed_time(after) for before, after in itertools.pairwise(events))


def host_us(call, runs, in_a_row=1):
    """How long a call keeps the host: the median of `runs`, or of a second's worth. Each row starts on an idle GPU."""
    times, end = [], time.perf_counter() + 1
    while len(times) < runs or time.perf_counter() < end:
        torch.cuda.synchronize()
        times += [1e3 * wall_ms(call, on_gpu=False) for _ in range(in_a_row)]
    torch.cuda.synchronize()
    return statistics.median(times)


def torch_peak_bytes(call):
    """The most that one call holds from PyTorch's allocator, its outputs included."""
    torch.cuda.synchronize()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() - before


def channels_last(tensor):
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.ndim, torch.contiguous_format)
    return tensor.contiguous(memory_format=layout)


def captured(call, warm_ups=3):
    """Warms `call` up and captures it in a CUDA graph."""
    for _ in range(warm_ups):
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph
