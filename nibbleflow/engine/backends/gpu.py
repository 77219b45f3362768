"""Start-up on a GPU: divides its memory, compiles kernels while the weights load, and captures graphs."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import torch

from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.engine.backends.backend import Backend, fit_limits, format_name
from nibbleflow.engine.batch import scratch_inputs
from nibbleflow.engine.kv_cache import CACHE_TYPES, bytes_per_token, cache_shape
from nibbleflow.engine.layers.decoder import Decoder, ModelResources
from nibbleflow.engine.layers.rotary import cos_sin_cache
from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.parallel.group import TensorParallelGroup
from nibbleflow.engine.runner import Runner, graph_sizes
from nibbleflow.engine.weights.arena import Arena
from nibbleflow.engine.weights.layout import Layout, WeightImage
from nibbleflow.engine.weights.sharding import ModelShard
from nibbleflow.errors import NibbleflowError
from nibbleflow.kernels.attention.cascade_gpu import CascadeAttention
from nibbleflow.kernels.attention.deterministic_gpu import DeterministicAttention
from nibbleflow.kernels.attention.flashinfer_gpu import GpuAttention, PrefillAttention
from nibbleflow.kernels.attention.interface import Attention
from nibbleflow.kernels.gemm.linear import Linear
from nibbleflow.kernels.gemm.linear_gpu import CublasLinear, TritonLinear
from nibbleflow.kernels.gemm.nvfp4_gpu import Nvfp4Linear, compile_gemms
from nibbleflow.kernels.rope import PAGE_SIZE, LayerCache
from nibbleflow.kernels.suite import gpu_kernels
from nibbleflow.models.architecture import Architecture

log = logging.getLogger(__name__)
WORKING_BYTES = 6 << 30  # activations, logits, and a reload's read buffers
MIN_CACHE_SHARE = 0.2  # of the card; staging moves to the host before the KV cache gets less
PROGRESS_SECONDS = 10
LOADING = "loading weights"
FLASHINFER = "compiling FlashInfer attention"


def start_on_gpu(
    checkpoint: Checkpoint, options: EngineOptions, shard: ModelShard, ranks: TensorParallelGroup
) -> Backend:
    model = shard.model
    device = torch.device("cuda", torch.cuda.current_device())
    cache_type = CACHE_TYPES.get(options.kv_cache_dtype, torch.bfloat16)
    deterministic = options.deterministic
    layout = Layout(checkpoint.description, shard, torch.bfloat16, True, options.emulate_w4a4)
    stage_on_gpu, cache_bytes = _divide_memory(layout, options)
    tokens = ranks.all_reduce_min(cache_bytes // bytes_per_token(model, cache_type), device)
    limits = fit_limits(model, options, (2048, 8192), tokens)
    arena = Arena(layout, device, stage_on_gpu)
    jobs: dict[str, Callable[[], Any]] = {LOADING: partial(arena.load, checkpoint)}
    if not deterministic:
        jobs[FLASHINFER] = partial(_prompt_attention, model, device, cache_type)
    for name, shape in layout.packed.items():
        size = " x ".join(str(extent) for extent in shape if extent)
        jobs[f"compiling NVFP4 products for {size}"] = partial(compile_gemms, shape, "gate_up" in name)
    done = _run_side_by_side(jobs)

    cache = torch.zeros(cache_shape(model, limits.pages), dtype=cache_type, device=device)
    cos_sin = cos_sin_cache(model, limits.context).to(device)
    matrix = partial(_matrix, arena.live, deterministic)
    decoder = Decoder(
        ModelResources(shard, arena.live.tensors, matrix, cos_sin, gpu_kernels(deterministic), ranks)
    )
    sizes = (cache[0, 0], model.heads, model.attention_scale, limits.running, -(-limits.context // PAGE_SIZE))
    attention: Attention = (
        DeterministicAttention(*sizes, limits.prefill_tokens)
        if deterministic
        else GpuAttention(done[FLASHINFER], CascadeAttention(*sizes))
    )
    runner = Runner(decoder, attention, [LayerCache(*layer) for layer in cache], limits)
    log.info("Compiling Triton kernels and capturing CUDA graphs")
    if not (options.disable_cuda_graph or options.share_gpu):  # gloo cannot be captured
        runner.capture(graph_sizes(min(limits.running, options.cuda_graph_max_bs or limits.running)))
    path = _path(checkpoint, layout, deterministic)
    path |= {"cuda_graphs": runner.graph_sizes, "staging": "device" if stage_on_gpu else "host"}
    return Backend(arena, runner, limits, done[LOADING], path)


def _path(checkpoint: Checkpoint, layout: Layout, deterministic: bool) -> dict[str, Any]:
    weights = "bf16"
    products = "Triton" if deterministic else "cuBLAS and Triton"
    if layout.packed or layout.awq_groups:
        weights = format_name(checkpoint)
        products = "Humming and own NVFP4 kernels (W4A16)" if layout.packed else "own Triton kernels (W4A16)"
    if layout.widened:
        weights += f"; {len(layout.widened)} partly quantized or oddly sized matrices in bf16"
    cascade = "FlashInfer for prompts, own cascade kernels for decoding"
    return {
        "device": torch.cuda.get_device_name(),
        "weights": weights,
        "products": products,
        "attention": "own kernel, in a fixed order" if deterministic else cascade,
    }


def _divide_memory(layout: Layout, options: EngineOptions) -> tuple[bool, int]:
    """Whether staging is on the GPU, and the bytes left for the KV cache."""
    free, total = torch.cuda.mem_get_info()
    spare = min(int(total * options.mem_fraction_static), free - WORKING_BYTES) - layout.size
    has_room = spare - layout.size >= MIN_CACHE_SHARE * total
    stage_on_gpu = options.staging == "device" or (options.staging == "auto" and has_room)
    if (cache_bytes := spare - stage_on_gpu * layout.size) <= 0:
        raise NibbleflowError(
            f"The weights take {layout.size / 1e9:.1f} GB{', and staging as much again' * stage_on_gpu}, "
            f"which leaves nothing for the KV cache: {free / 1e9:.1f} GB of the GPU's {total / 1e9:.1f} GB "
            f"is free, and --mem-fraction-static is {options.mem_fraction_static}."
        )
    return stage_on_gpu, cache_bytes


def _prompt_attention(model: Architecture, device: torch.device, cache_type: torch.dtype) -> PrefillAttention:
    attention = PrefillAttention(
        device, model.heads, model.kv_heads, model.head_dim, model.attention_scale, cache_type
    )
    attention.prepare(scratch_inputs(0, prompts=1).attention)  # the first plan compiles
    return attention


def _matrix(image: WeightImage, deterministic: bool, name: str) -> Linear:
    if shape := image.layout.packed.get(name):
        return Nvfp4Linear(shape, image.nvfp4(name), deterministic)
    if name in image.layout.awq_groups:
        return TritonLinear(*image.awq(name))
    return (TritonLinear if deterministic else CublasLinear)(image.tensors[name])


def _run_side_by_side(jobs: dict[str, Callable[[], Any]]) -> dict[str, Any]:
    device = torch.cuda.current_device()
    started = time.monotonic()
    pool = ThreadPoolExecutor(len(jobs), initializer=lambda: torch.cuda.set_device(device))
    futures: dict[str, Future[Any]] = {name: pool.submit(job) for name, job in jobs.items()}
    while busy := [name for name, future in futures.items() if not future.done()]:
        log.info("%.0f s: %s (compiled kernels are cached)", time.monotonic() - started, "; ".join(busy))
        for future in wait(futures.values(), PROGRESS_SECONDS, "FIRST_EXCEPTION").done:
            future.result()  # a bad checkpoint is reported without waiting for the compilers
    pool.shutdown()
    return {name: future.result() for name, future in futures.items()}
