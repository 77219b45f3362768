"""The engine's figures, as an HTTP client sees them."""

import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import loads, server
from benchmarks.report import print_table
from nibbleflow.checkpoint.folder import open_checkpoint
from nibbleflow.client.launch import EngineProcess


def run(checkpoint: Path) -> None:
    print_table("Serving", ["Figure", "Value"], _rows(checkpoint))


def _rows(checkpoint: Path) -> Iterator[tuple[str, object]]:
    started = time.perf_counter()
    with EngineProcess(checkpoint, "cuda") as engine:
        info = engine.wait_until_ready().model_info()
        yield "Seconds from launch to ready", time.perf_counter() - started
        yield (
            "Weights in GPU memory over the checkpoint's size",
            f"{info['weight_bytes'] / open_checkpoint(checkpoint).size:.4f}",
        )

        def host_gigabytes() -> float:
            front = psutil.Process(engine.pid)
            return sum(process.memory_info().rss for process in [front, *front.children()]) / 1e9

        rates = {}
        for name, make_load in loads.LOADS.items():
            rates[name] = server.rate(engine.url, make_load())
            yield f"Tokens/s: {name}", rates[name]
        before = host_gigabytes()
        one_batch = loads.batch().counted_tokens / rates["batch"]
        (ten_batches,) = server.times(engine.url, loads.batch(10 * loads.REQUESTS), 1)
        yield "Time for ten times the requests, over the time for one batch", ten_batches / one_batch
        yield "Host memory in GB, before and after those", f"{before:.2f}, {host_gigabytes():.2f}"
