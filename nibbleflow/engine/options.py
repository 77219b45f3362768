"""What is chosen when an engine starts."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from nibbleflow.checkpoint.overrides import LOADS_MTP_LAYER
from nibbleflow.errors import UsageError
from nibbleflow.formats.quantization import NVFP4_ONLINE
from nibbleflow.options.base import CommandLineForm, option
from nibbleflow.options.common import ENGINE_HELP, ExecutionOptions, HubOptions, OwnEngine, StoreOptions

Staging = Literal["auto", "device", "host"]
CacheType = Literal["auto", "bf16", "fp8_e4m3", "fp8_e5m2"]
MemoryTag = Literal["weights", "kv_cache", "cuda_graph"]  # SGLang's names for what can be released
SpeculativeAlgorithm = Literal["NGRAM", "NEXTN"]
DEFAULT_DRAFTS = {"NGRAM": 11, "NEXTN": 3}  # as in SGLang
WEIGHTS = "weights"
KV_CACHE = "kv_cache"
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


def _parse_algorithm(name: str | None) -> str | None:
    """Take SGLang's spellings. Its EAGLE is NEXTN wherever no draft model is named."""
    if name is None:
        return None
    return "NEXTN" if name.upper() == "EAGLE" else name.upper()


@dataclass(frozen=True, kw_only=True)
class EngineOptions(HubOptions, StoreOptions, ExecutionOptions):
    """The worker's options. None leaves a choice to the engine, which makes it by device and free memory."""

    engine: OwnEngine = option("auto", f"Run the model on this engine. {ENGINE_HELP}")
    deterministic: bool = option(
        False,
        "Give a request the same output, bit for bit, whatever else is in the batch. This is slower.",
        flags=("--enable-deterministic-inference",),
    )
    kv_cache_dtype: CacheType = option(
        "auto",
        "Hold the KV cache in this number type. auto is bf16 on a GPU and fp32 on a CPU.",
        command_line=CommandLineForm(
            Literal[CacheType, "bfloat16"], "auto", lambda name: name.replace("bfloat16", "bf16")
        ),
    )
    model_overrides: dict[str, Any] | None = option(
        None,
        "Replace entries of the model's config.json with those of this JSON object.",
        flags=("--json-model-override-args",),
        command_line=CommandLineForm(str, "{}", _parse_overrides),
    )
    context_length: int | None = option(
        None,
        "Allow this many tokens in a request, counting its prompt and its reply.",
        default_text="the model's own limit",
        ge=1,
    )
    max_running_requests: int | None = option(
        None, "Run at most this many requests at once.", default_text="2048, or 256 on a CPU", ge=1
    )
    max_total_tokens: int | None = option(
        None, "Make the KV cache hold this many tokens.", default_text="as many as fit in memory", ge=1
    )
    chunked_prefill_size: int | None = option(
        None,
        "Process at most this many prompt tokens in one step. "
        f"-1, with which SGLang asks for whole prompts, stands for {UNCHUNKED_PREFILL_TOKENS}.",
        default_text="8192, or 1024 on a CPU",
        command_line=CommandLineForm(int | None, None, _parse_chunk_size),
    )
    cuda_graph_max_bs: int | None = option(
        None,
        "Capture CUDA graphs for batches of up to this many requests.",
        default_text="the largest batch",
        flags=("--cuda-graph-max-bs", "--cuda-graph-max-bs-decode"),
        ge=1,
    )
    mem_fraction_static: float = option(
        0.85, "Use this share of the GPU's memory for the weights, reloads and the KV cache.", ge=0.01, le=1
    )
    staging: Staging = option(
        "auto",
        "Prepare a reload's new weights in the GPU's memory (device) or in the host's. "
        "auto takes the GPU's if it has room.",
    )
    reload_hold_timeout: float = option(
        30.0,
        "Let a reload hold new requests back for at most this many seconds while running ones finish.",
        gt=0,
    )
    disable_cuda_graph: bool = option(
        False,
        "Use no CUDA graphs, and launch every kernel from Python. This is slower.",
        flags=("--disable-cuda-graph", "--disable-decode-cuda-graph"),
    )
    disable_radix_cache: bool = option(
        False, "Compute every prompt in full, even if it begins like an earlier one."
    )
    exclude: list[str] | None = option(
        None,
        f"With --quantization {NVFP4_ONLINE}, keep these modules in 16 bits. "
        "Give a name, a glob or re:PATTERN, and repeat the flag for more.",
    )
    enable_memory_saver: bool = option(
        False, "Let /release_memory_occupation give the GPU's memory to a trainer on the same card."
    )
    enable_weights_cpu_backup: bool = option(
        False, "Keep released weights in host memory, so that they need not be sent again."
    )
    enable_return_routed_experts: bool = option(
        False, "Record the experts that each token is routed to, for requests with return_routed_experts."
    )
    speculative_algorithm: SpeculativeAlgorithm | None = option(
        None,
        "Guess several tokens, and check them in one step. NGRAM guesses from the request's own text, "
        "and NEXTN with the model's layer for multi-token prediction.",
        default_text="off",
        command_line=CommandLineForm(str | None, None, _parse_algorithm),
    )
    speculative_num_draft_tokens: int | None = option(
        None,
        "Check at most this many of a request's tokens in one step. All but the first are guesses.",
        default_text="12 for NGRAM, and 4 for NEXTN",
        ge=2,
        le=64,
    )
    speculative_num_steps: int | None = option(
        None,
        "With NEXTN, guess this many tokens ahead. This wins over --speculative-num-draft-tokens.",
        default_text="3",
        ge=1,
        le=63,
    )
    quantizes_online: bool = False  # set by --quantization
    share_gpu: bool = False  # all ranks on one card, over gloo, so that one card can test their kernels

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.speculative_algorithm and (
            self.speculative_num_draft_tokens or self.speculative_num_steps
        ):
            raise UsageError("A number of speculative tokens or steps needs --speculative-algorithm.")

    @property
    def max_drafts(self) -> int:
        """The most tokens that are guessed for one request in one step."""
        if not self.speculative_algorithm:
            return 0
        if self.speculative_algorithm == "NEXTN" and self.speculative_num_steps:
            return self.speculative_num_steps
        if self.speculative_num_draft_tokens:
            return self.speculative_num_draft_tokens - 1
        return DEFAULT_DRAFTS[self.speculative_algorithm]

    @property
    def config_overrides(self) -> dict[str, Any] | None:
        """The entries with which the built-in engine reads every config.json."""
        if self.speculative_algorithm == "NEXTN":
            return (self.model_overrides or {}) | {LOADS_MTP_LAYER: True}
        return self.model_overrides
