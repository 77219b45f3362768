"""Describes how an engine runs its model, for the log and for results."""

from collections.abc import Mapping
from typing import Any


def describe_execution(info: Mapping[str, Any]) -> str:
    """Describe in one line how an engine runs its model, given its reply to /get_model_info."""
    execution = info.get("execution")
    if not execution:
        return "an external server"
    device = execution["device"]
    if execution["cuda_graphs"]:
        device += f", {len(execution['cuda_graphs'])} CUDA graphs"
    parts = [device]
    if info.get("engine") == "reference":
        parts.insert(0, "reference engine")
    parts += [f"{key}: {execution[key]}" for key in ("weights", "products", "attention")]
    if "batching" in execution:
        parts.append(f"batching: {execution['batching']}")
    if info.get("emulate_w4a4"):
        parts.append("activations: rounded to NVFP4")
    if info.get("kv_cache_dtype", "auto") != "auto":
        parts.append(f"KV cache: {info['kv_cache_dtype']}")
    if info.get("tp_size", 1) > 1:
        parts.append(f"{info['tp_size']} ranks")
    if info.get("enable_deterministic_inference"):
        parts.append("deterministic")
    return "; ".join(parts)
