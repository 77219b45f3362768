"""What is chosen when an engine starts."""

from dataclasses import dataclass
from typing import Any, Literal

Device = Literal["auto", "cpu", "cuda"]
Staging = Literal["auto", "device", "host"]
CacheType = Literal["auto", "bf16", "fp8_e4m3", "fp8_e5m2"]


@dataclass(frozen=True)
class EngineOptions:
    """None leaves a choice to the engine, which makes it by device and free memory."""

    device: Device = "auto"
    context_length: int | None = None
    max_running_requests: int | None = None
    max_total_tokens: int | None = None
    chunked_prefill_size: int | None = None
    mem_fraction_static: float = 0.85
    cuda_graph_max_bs: int | None = None
    disable_cuda_graph: bool = False
    disable_radix_cache: bool = False
    staging: Staging = "auto"
    emulate_w4a4: bool = False
    kv_cache_dtype: CacheType = "auto"
    deterministic: bool = False
    model_overrides: dict[str, Any] | None = None
    tp_size: int = 1
    share_gpu: bool = False  # all ranks on one card, over gloo, so that one card can test their kernels
    # Where a reload looks for a model that is not a folder.
    store: str | None = None
    cache_dir: str | None = None
    offline: bool = False
