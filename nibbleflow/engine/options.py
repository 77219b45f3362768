"""What is chosen when an engine starts."""

from dataclasses import dataclass
from typing import Literal

Device = Literal["auto", "cpu", "cuda"]
Staging = Literal["auto", "device", "host"]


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
    # Where a reload looks for a model that is not a folder.
    store: str | None = None
    cache_dir: str | None = None
    offline: bool = False
