"""A breakdown of GPU time by kernel, from running the engine in this process under a profiler."""

import re
import time
from collections import Counter
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.loads import LOADS, Load
from benchmarks.report import print_table
from nibbleflow.checkpoint.folder import open_checkpoint
from nibbleflow.engine.builtin import BuiltinEngine
from nibbleflow.engine.messages import GenerateRequest
from nibbleflow.engine.options import EngineOptions

# A kernel counts towards the first pattern that its function's name matches.
CATEGORIES = {
    "grouped_gemm": "Experts' GEMMs and activation, grouped",
    "skinny|^gemv$": "GEMMs with few rows",
    "humming": "GEMMs by Humming",
    "^dequantize": "Dequantizing weights for cuBLAS",
    "deterministic_attention": "Attention in a fixed order",
    "^_dense_gemm|^_moe_gemm|^_?router": "Own 16-bit GEMMs, such as routers",
    "^_per_head_gemm": "Latent attention's expansions",
    "^_causal_conv|^_gated_delta_rule": "Gated delta net",
    "^attend_|^merge_|^prefixes$": "Attention: decoding",
    "^prefill$|flashinfer": "Attention: prompts",
    "nvjet|gemm|gemv|cublas|cutlass": "cuBLAS: dequantized weights, head and routers",
    "add_norm": "Expert sum, residual and norm",
    "rope_and_store_": "q/k norm, RoPE and KV write",
    "act_and_mul|^_apply_gate|^_soft_cap": "Activation, where not fused",
    "^_topk_|^_group_by_expert": "Routing",
    "^_sample_|^_normalize_": "Sampling and log-probabilities",
    "": "Copies and the rest",
}


def run(checkpoint: Path, deterministic: bool) -> None:
    """Print the GPU time of each category of kernel, under each load."""
    engine = BuiltinEngine(
        open_checkpoint(checkpoint), EngineOptions(device="cuda", deterministic=deterministic), lambda _: None
    )
    seconds = [_measure(engine, make_load()) for make_load in LOADS.values()]
    labels = [*CATEGORIES.values(), "GPU idle", "Total"]
    rows = [(label, *(each[label] * 1e3 for each in seconds)) for label in labels]
    rows = [row for row in rows if any(row[1:])]
    print_table("Where the time goes, in ms", ["Work", *LOADS], rows)


def _measure(engine: BuiltinEngine, load: Load) -> Counter[str]:
    """Serve a load under the profiler, and return the seconds spent in each category."""

    def serve() -> None:
        engine.scheduler.reset_prefix_cache()
        for request_id, (prompt, new_tokens) in enumerate(load.questions):
            request = GenerateRequest(
                request_id,
                prompt,
                new_tokens,
                float(load.is_sampled),
                seed=request_id,
                ignore_eos=True,
                logprobs=load.is_sampled,
            )
            engine.handle_message(request)
        while engine.step():
            pass

    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        started = time.perf_counter()
        serve()
        torch.cuda.synchronize()
        total = time.perf_counter() - started
    events = (
        event for event in profiler.profiler.kineto_results.events() if event.device_type().name == "CUDA"
    )
    kernel_seconds: Counter[str] = Counter()
    busy_until = 0
    # Launches overlap, so a kernel is charged only from the moment that the one before it ended.
    for start, end, name in sorted((event.start_ns(), event.end_ns(), event.name()) for event in events):
        kernel_seconds[name] += max(0, end - max(start, busy_until)) / 1e9
        busy_until = max(busy_until, end)
    seconds: Counter[str] = Counter({"Total": total, "GPU idle": total - kernel_seconds.total()})
    for name, duration in kernel_seconds.items():
        category = next(label for pattern, label in CATEGORIES.items() if re.search(pattern, name))
        seconds[category] += duration
    return seconds
