"""Starts the backend on a GPU: budgets memory, compiles kernels while weights load, and captures graphs."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from threading import Thread
from typing import Any

import torch
from triton.runtime.cache import triton_key

from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.engine.backends.backend import Backend, CacheBudget, fit_limits, format_name
from nibbleflow.engine.batch import dummy_inputs
from nibbleflow.engine.kv_cache import KV_CACHE_DTYPES, allocate_cache, bytes_per_token
from nibbleflow.engine.layers.decoder import Decoder
from nibbleflow.engine.layers.resources import ModelResources
from nibbleflow.engine.layers.rotary import cos_sin_caches
from nibbleflow.engine.memory.saver import MemorySaver
from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.parallel.group import TensorParallelGroup
from nibbleflow.engine.routed_experts import make_record
from nibbleflow.engine.runner import MAX_GRAPH_PREFILL_TOKENS, ModelRunner, capture_sizes
from nibbleflow.engine.scheduler import SchedulerLimits
from nibbleflow.engine.state_cache import allocate_states, bytes_per_state
from nibbleflow.engine.weights.arena import Arena
from nibbleflow.engine.weights.layout import Layout, WeightImage
from nibbleflow.errors import NibbleflowError
from nibbleflow.kernels.attention.cascade_gpu import CascadeAttention
from nibbleflow.kernels.attention.combined_gpu import GpuAttention, Prefill, has_prefill, make_prefill
from nibbleflow.kernels.attention.deterministic_gpu import DeterministicAttention
from nibbleflow.kernels.attention.interface import Attention
from nibbleflow.kernels.attention.prefill_gpu import OwnPrefillAttention
from nibbleflow.kernels.attention.prefixes_gpu import make_prefix_kernel
from nibbleflow.kernels.gemm.linear import Linear
from nibbleflow.kernels.gemm.linear_gpu import CublasLinear, TritonLinear
from nibbleflow.kernels.gemm.nvfp4_gpu import Nvfp4Linear, compile_gemms
from nibbleflow.kernels.portability import uses_portable_kernels
from nibbleflow.kernels.rope import PAGE_SIZE
from nibbleflow.kernels.suite import gpu_kernels
from nibbleflow.models.caches import AttentionShape

log = logging.getLogger(__name__)
WORKING_BYTES = 6 << 30  # activations, logits, and a reload's read buffers
MIN_CACHE_FRACTION = 0.2  # of the GPU's memory; staging moves to the host before the KV cache gets less
DEFAULT_RUNNING_REQUESTS = 2048
DEFAULT_PREFILL_TOKENS = 8192
PROGRESS_SECONDS = 10
LOAD_JOB = "loading weights"


def start_on_gpu(checkpoint: Checkpoint, options: EngineOptions, tp_group: TensorParallelGroup) -> Backend:
    """Load this rank's shard of the model, build its KV cache and runner, and capture CUDA graphs."""
    model = checkpoint.description.architecture
    shapes = model.attention_shapes(tp_group.place)
    device = torch.device("cuda", torch.cuda.current_device())
    cache_dtype = KV_CACHE_DTYPES.get(options.kv_cache_dtype, torch.bfloat16)
    deterministic = options.deterministic
    layout = Layout(checkpoint.description, tp_group.place, torch.bfloat16, True, options)
    stage_on_gpu, cache_bytes = _budget_memory(layout, options)
    budget = CacheBudget(
        tp_group.all_reduce_min(cache_bytes, device),
        bytes_per_token(model, tp_group.place, cache_dtype, options),
        bytes_per_state(model, tp_group.place, torch.bfloat16),
    )
    limits = fit_limits(model, options, budget, DEFAULT_RUNNING_REQUESTS, DEFAULT_PREFILL_TOKENS)

    # Triton would otherwise hash its own files at its first launch, which holds up the weights.
    Thread(target=triton_key).start()
    memory = MemorySaver(device, options)
    arena = Arena(layout, device, stage_on_gpu, memory)
    jobs: dict[str, Callable[[], Any]] = {LOAD_JOB: partial(arena.load, checkpoint)}
    prefills: dict[AttentionShape, Prefill] = {}
    if not deterministic:
        prefills = {
            shape: make_prefill(shape, device, cache_dtype)
            for shape in shapes
            if has_prefill(shape, cache_dtype)
        }
    for number, prefill in enumerate(prefills.values(), 1):
        first_plan = partial(prefill.prepare, dummy_inputs(0, num_prefills=1).attention)  # it compiles
        jobs[f"compiling attention for prompts, {number} of {len(prefills)}"] = first_plan
    jobs |= _gemm_jobs(layout, deterministic, device)
    job_results = _run_concurrently(jobs)

    kv_caches = allocate_cache(model, tp_group.place, limits.num_pages, cache_dtype, memory)
    states = allocate_states(model, tp_group.place, limits.num_states, torch.bfloat16, memory)
    resources = ModelResources(
        model=model,
        tensors=arena.live.tensors,
        make_linear=partial(_make_linear, arena.live, deterministic),
        cos_sin_caches=cos_sin_caches(model, limits.context_length, device),
        kernels=gpu_kernels(deterministic),
        tp_group=tp_group,
    )
    decoder = Decoder(resources)
    attention = {
        each: _build_attention(each, limits, device, cache_dtype, prefills.get(each)) for each in shapes
    }
    routed_experts = make_record(model, options, limits.num_pages, memory)
    runner = ModelRunner(decoder, attention, kv_caches, states, limits, routed_experts)

    log.info("Compiling Triton kernels and capturing CUDA graphs")
    if not (options.disable_cuda_graph or options.share_gpu):  # gloo cannot be captured
        max_graph_size = _max_decode_rows(limits)
        if options.cuda_graph_max_bs:
            max_graph_size = min(max_graph_size, options.cuda_graph_max_bs + limits.max_draft_tokens)
        runner.capture_graphs(capture_sizes(max_graph_size))
    execution = _describe_kernels(layout, deterministic, [prefills.get(shape) for shape in shapes])
    execution["cuda_graphs"] = runner.graph_sizes
    execution["staging"] = "device" if stage_on_gpu else "host"
    return Backend(arena, runner, limits, job_results[LOAD_JOB], execution)


def _gemm_jobs(layout: Layout, deterministic: bool, device: torch.device) -> dict[str, Callable[[], Any]]:
    """Name the jobs that compile the NVFP4 GEMMs, and that check the portable ones."""
    jobs: dict[str, Callable[[], Any]] = {}
    for name, shape in layout.packed.items():
        job_name = f"compiling NVFP4 products for {' x '.join(str(extent) for extent in shape if extent)}"
        if uses_portable_kernels():
            from nibbleflow.engine.backends.portable_check import compile_and_check  # imports Humming

            jobs[job_name] = partial(compile_and_check, shape, deterministic, device)
        else:
            jobs[job_name] = partial(compile_gemms, shape, "gate_up" in name)
    return jobs


def _describe_kernels(
    layout: Layout, deterministic: bool, prefills: Sequence[Prefill | None]
) -> dict[str, Any]:
    """Name the GPU, the form of the weights, and the kernels for GEMMs ("products") and attention."""
    weights = "bf16"
    gemms = "Triton" if deterministic else "cuBLAS and Triton"
    if layout.packed or layout.awq_group_sizes or layout.fp8_names:
        weights = format_name(layout)
        gemms = "Humming and own NVFP4 kernels (W4A16)" if layout.packed else "own Triton kernels (W4A16)"
    if layout.packed and uses_portable_kernels():
        gemms = "Humming's portable kernels (W4A16)"
    if layout.fp8_names:
        gemms += ", and own Triton kernels (W8A16)"
    if layout.dequantized_names:
        weights += f"; {len(layout.dequantized_names)} partly quantized or oddly sized matrices in bf16"
    if deterministic:
        attention = "own kernel, in a fixed order"
    else:
        makers = {
            "own kernel" if isinstance(each, OwnPrefillAttention) else "FlashInfer"
            for each in prefills
            if each
        }
        attention = (
            f"{' and '.join(sorted(makers)) or 'own kernel'} for prompts, own cascade kernels for decoding"
        )
        if None in prefills:
            attention += ", and own kernel for both in layers with wide heads"
    return {
        "device": torch.cuda.get_device_name(),
        "weights": weights,
        "products": gemms,
        "attention": attention,
    }


def _budget_memory(layout: Layout, options: EngineOptions) -> tuple[bool, int]:
    """Return whether reloads are staged on the GPU, and the bytes left for the KV cache."""
    free, total = torch.cuda.mem_get_info()
    spare = min(int(total * options.mem_fraction_static), free - WORKING_BYTES) - layout.size
    staging_fits = spare - layout.size >= MIN_CACHE_FRACTION * total
    stage_on_gpu = options.staging == "device" or (options.staging == "auto" and staging_fits)
    cache_bytes = spare - layout.size if stage_on_gpu else spare
    if cache_bytes <= 0:
        staging = ", and staging as much again" if stage_on_gpu else ""
        raise NibbleflowError(
            f"The weights take {layout.size / 1e9:.1f} GB{staging}, "
            f"which leaves nothing for the KV cache: {free / 1e9:.1f} GB of the GPU's {total / 1e9:.1f} GB "
            f"is free, and --mem-fraction-static is {options.mem_fraction_static}."
        )
    return stage_on_gpu, cache_bytes


def _max_decode_rows(limits: SchedulerLimits) -> int:
    """Return the size of the largest graph. It has room for prompts where a small batch is often full."""
    rows = limits.max_sampled_rows
    prefill_rows = min(rows, limits.max_prefill_tokens, MAX_GRAPH_PREFILL_TOKENS)
    return max(rows, min(rows + prefill_rows, DEFAULT_RUNNING_REQUESTS))


def _build_attention(
    shape: AttentionShape,
    limits: SchedulerLimits,
    device: torch.device,
    cache_dtype: torch.dtype,
    prefill: Prefill | None,
) -> Attention:
    """Build an attention backend. Without `prefill`, the deterministic kernel does it all."""
    max_rows = _max_decode_rows(limits)
    max_pages = -(-limits.context_length // PAGE_SIZE)
    if prefill is None:
        return DeterministicAttention(shape, device, max_rows, max_pages, limits.max_prefill_tokens)
    prefix_kernel = make_prefix_kernel(shape, cache_dtype)
    return GpuAttention(prefill, CascadeAttention(shape, device, max_rows, max_pages, prefix_kernel))


def _make_linear(weights: WeightImage, deterministic: bool, name: str) -> Linear:
    """Build the linear layer that suits the form in which the arena holds this weight."""
    if shape := weights.layout.packed.get(name):
        if uses_portable_kernels():
            from nibbleflow.kernels.gemm.portable_gpu import PortableNvfp4Linear

            return PortableNvfp4Linear(shape, weights.nvfp4(name))
        return Nvfp4Linear(shape, weights.nvfp4(name), deterministic)
    if name in weights.layout.awq_group_sizes:
        return TritonLinear(*weights.awq(name))
    if name in weights.layout.fp8_names:
        codes, row_scales = weights.fp8(name)
        return TritonLinear(codes, scales=row_scales)
    if deterministic:
        return TritonLinear(weights.tensors[name])
    return CublasLinear(weights.tensors[name])


def _run_concurrently(jobs: dict[str, Callable[[], Any]]) -> dict[str, Any]:
    """Run each job on a thread of its own, log those still running, and return the results by name."""
    device = torch.cuda.current_device()
    started = time.monotonic()
    pool = ThreadPoolExecutor(len(jobs), initializer=lambda: torch.cuda.set_device(device))
    futures: dict[str, Future[Any]] = {name: pool.submit(job) for name, job in jobs.items()}
    while running := [name for name, future in futures.items() if not future.done()]:
        log.info("%.0f s: %s (compiled kernels are cached)", time.monotonic() - started, "; ".join(running))
        for future in wait(futures.values(), PROGRESS_SECONDS, "FIRST_EXCEPTION").done:
            future.result()  # a bad checkpoint is reported without waiting for the compilers
    pool.shutdown()
    return {name: future.result() for name, future in futures.items()}
