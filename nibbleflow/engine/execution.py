"""Describes how an engine runs its model, for the log and for results."""

from collections.abc import Mapping
from typing import Any


def describe_execution(info: Mapping[str, Any]) -> str:
    """One line on how an engine runs its model, from /get_model_info."""
    if not (path := info.get("execution")):
        return "an external server"
    graphs = f", {len(path['cuda_graphs'])} CUDA graphs" if path["cuda_graphs"] else ""
    parts = (f"{part}: {path[part]}" for part in ("weights", "products", "attention"))
    chosen = {
        "activations: rounded to NVFP4": info.get("emulate_w4a4"),
        f"KV cache: {info.get('kv_cache_dtype')}": info.get("kv_cache_dtype", "auto") != "auto",
        f"{info.get('tp_size')} ranks": info.get("tp_size", 1) > 1,
        "deterministic": info.get("enable_deterministic_inference"),
    }
    return "; ".join([path["device"] + graphs, *parts, *(text for text, holds in chosen.items() if holds)])
