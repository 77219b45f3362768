"""Where the GPU's time goes, by running the load through the engine in this process under a profiler."""

import random
import re
import time
from collections import Counter
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import synthetic
from benchmarks.report import print_table
from nibbleflow.engine.core import Engine
from nibbleflow.engine.messages import GenerateRequest
from nibbleflow.engine.options import EngineOptions

KINDS = {
    "grouped_gemm": "Experts' products and activation, grouped",
    "skinny": "Products with few rows",
    "humming": "Products by Humming",
    "widen": "Widening weights for cuBLAS",
    "in_order": "Attention in a fixed order",
    "^_multiply": "Triton products: head and routers",
    "attend_|_merge": "Attention: decoding",
    "flashinfer": "Attention: prompts (FlashInfer)",
    "nvjet|gemm|gemv|cublas|cutlass": "cuBLAS: widened weights, head and routers",
    "add_norm": "Expert sum, residual and norm",
    "rotate": "q/k norm, RoPE and KV write",
    "silu_and_mul": "Activation, where not fused",
    "choose|_collect": "Routing",
    "best_of": "Sampling",
    "": "Copies and the rest",
}


def run(checkpoint: Path, deterministic: bool) -> None:
    engine = Engine(checkpoint, EngineOptions(device="cuda", deterministic=deterministic), lambda _: None)
    single = [synthetic.Question(synthetic.token_ids(random.Random(0), 64), 256)]
    loads = [_measure(engine, load) for load in (synthetic.questions(synthetic.REQUESTS), single)]
    rows = [(kind, *(load[kind] * 1e3 for load in loads)) for kind in (*KINDS.values(), "GPU idle", "Total")]
    rows = [row for row in rows if any(row[1:])]
    print_table("Where the time goes, in ms", ["Work", "The batch", "One request"], rows)


def _measure(engine: Engine, load: list[synthetic.Question]) -> Counter[str]:
    def serve() -> None:
        engine.scheduler.pool.forget()
        for number, (prompt, new_tokens) in enumerate(load):
            engine.handle(GenerateRequest(number, prompt, new_tokens, ignore_eos=True))
        while engine.advance():
            pass

    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        started = time.perf_counter()
        serve()
        torch.cuda.synchronize()
        total = time.perf_counter() - started
    events = (
        event for event in profiler.profiler.kineto_results.events() if event.device_type().name == "CUDA"
    )
    by_name: Counter[str] = Counter()
    busy_until = 0
    # Launches overlap, so a kernel is charged only from the moment that the one before it ended.
    for start, end, name in sorted((event.start_ns(), event.end_ns(), event.name()) for event in events):
        by_name[name] += max(0, end - max(start, busy_until)) / 1e9
        busy_until = max(busy_until, end)
    seconds: Counter[str] = Counter({"Total": total, "GPU idle": total - by_name.total()})
    for name, spent in by_name.items():
        seconds[next(kind for pattern, kind in KINDS.items() if re.search(pattern, name))] += spent
    return seconds
