"""What is chosen when an engine starts."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from nibbleflow.errors import UsageError
from nibbleflow.options.base import CommandLineForm, option
from nibbleflow.options.common import ENGINE_HELP, ExecutionOptions, HubOptions, OwnEngine, StoreOptions

Staging = Literal["auto", "device", "host"]
CacheType = Literal["auto", "bf16", "fp8_e4m3", "fp8_e5m2"]
UNCHUNKED_PREFILL_TOKENS = 32_768  # for SGLang's chunk size of -1


def _parse_overrides(text: str) -> dict[str, Any]:
    try:
        overrides = json.loads(text)
    except ValueError as error:
        raise UsageError(f"--json-model-override-args is not JSON ({error}).") from None
    if not isinstance(overrides, dict):
        raise UsageError("--json-model-override-args must be a JSON object.")
    return overrides


def _parse_chunk_size(size: int | None) -> int | None:
    if size == -1:
        return UNCHUNKED_PREFILL_TOKENS
    if size is not None and size < 1:
        raise UsageError("--chunked-prefill-size must be positive, or -1.")
    return size


@dataclass(frozen=True, kw_only=True)
class EngineOptions(HubOptions, StoreOptions, ExecutionOptions):
    """The worker's options. None leaves a choice to the engine, which makes it by device and free memory."""

    engine: OwnEngine = option("auto", f"The engine that serves the model. {ENGINE_HELP}")
    deterministic: bool = option(
        False,
        "Make a request's output independent of all others.",
        flags=("--enable-deterministic-inference",),
    )
    kv_cache_dtype: CacheType = option(
        "auto",
        "Type of the KV cache. auto is bf16 on a GPU and fp32 on a CPU.",
        command_line=CommandLineForm(
            Literal[CacheType, "bfloat16"], "auto", lambda name: name.replace("bfloat16", "bf16")
        ),
    )
    model_overrides: dict[str, Any] | None = option(
        None,
        "A JSON object whose entries replace those of config.json.",
        flags=("--json-model-override-args",),
        command_line=CommandLineForm(str, "{}", _parse_overrides),
    )
    context_length: int | None = option(None, "Most tokens in a request.", default_text="the model's", ge=1)
    max_running_requests: int | None = option(
        None, "Most requests in a batch.", default_text="2048; 256 on a CPU", ge=1
    )
    max_total_tokens: int | None = option(
        None, "Size of the KV cache, in tokens.", default_text="by free memory", ge=1
    )
    chunked_prefill_size: int | None = option(
        None,
        "Most prompt tokens in a step. -1 is for whole prompts.",
        default_text="8192; 1024 on a CPU",
        command_line=CommandLineForm(int | None, None, _parse_chunk_size),
    )
    cuda_graph_max_bs: int | None = option(
        None,
        "Largest batch for which a CUDA graph is captured.",
        default_text="the largest batch",
        flags=("--cuda-graph-max-bs", "--cuda-graph-max-bs-decode"),
        ge=1,
    )
    mem_fraction_static: float = option(
        0.85, "Share of the GPU's memory for weights, staging and the KV cache.", ge=0.01, le=1
    )
    staging: Staging = option("auto", "Where a reload is prepared on a GPU host.")
    reload_hold_timeout: float = option(
        30.0, "Most seconds for which a reload holds new requests while running ones finish.", gt=0
    )
    disable_cuda_graph: bool = option(
        False,
        "Launch every kernel from Python.",
        flags=("--disable-cuda-graph", "--disable-decode-cuda-graph"),
    )
    disable_radix_cache: bool = option(False, "Share no prefixes between requests.")
    share_gpu: bool = False  # all ranks on one card, over gloo, so that one card can test their kernels
