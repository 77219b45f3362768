"""Times GPU work under CUDA graphs, and gives the card's limits."""

import statistics
from collections.abc import Callable, Sequence

import torch

COPY_BYTES_PER_SECOND, BF16_FLOPS = 3.0e12, 798e12  # as measured on an H100 80 GB
CALLS = 24


def microseconds(calls: Sequence[Callable[[], object]]) -> float:
    """The median for one call. Calls take turns, so that the L2 cache cannot hold their inputs."""
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        calls[0]()  # cuBLAS sets up a workspace for each stream
        graph.capture_begin()
        for index in range(CALLS):
            calls[index % len(calls)]()
        graph.capture_end()
        times = []
        for _ in range(6):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) * 1000 / CALLS)
    return statistics.median(times[1:])


def limit(moved_bytes: float, flops: float = 0) -> float:
    return max(moved_bytes / COPY_BYTES_PER_SECOND, flops / BF16_FLOPS) * 1e6
