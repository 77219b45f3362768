"""Times of each kernel beside a library's and the GPU's roofline limit, at Qwen3-30B-A3B's shapes."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from humming.tune import get_heuristics_config

from benchmarks.report import print_table
from benchmarks.timing import limit, microseconds
from nibbleflow.kernels import routing_gpu
from nibbleflow.kernels.attention.cascade_gpu import CascadeAttention
from nibbleflow.kernels.attention.flashinfer_gpu import PrefillAttention
from nibbleflow.kernels.attention.interface import AttentionPlan, Spans
from nibbleflow.kernels.attention.prefixes_gpu import make_prefix_kernel
from nibbleflow.kernels.gemm.expert_blocks_gpu import expert_blocks
from nibbleflow.kernels.gemm.humming_gpu import compile_humming_kernels, launch_humming, layer_config
from nibbleflow.kernels.gemm.nvfp4_gpu import Nvfp4Linear
from nibbleflow.kernels.gemm.nvfp4_layout import Nvfp4Shape, Nvfp4Tensors
from nibbleflow.kernels.rope import PAGE_SIZE, LayerCache, QkvEpilogue
from nibbleflow.kernels.suite import Kernels, gpu_kernels
from nibbleflow.kernels.upload import offsets_of
from nibbleflow.models.caches import AttentionShape

HIDDEN_SIZE = 2048
NUM_HEADS = 32
NUM_KV_HEADS = 4
HEAD_DIM = 128
NUM_EXPERTS = 128
TOP_K = 8
EXPERT_WIDTH = 768
VOCAB_SIZE = 151_936
DENSE_SHAPES = {
    "qkv": Nvfp4Shape(0, 5120, HIDDEN_SIZE),
    "output": Nvfp4Shape(0, HIDDEN_SIZE, 4096),
    "an 8B model's gate and up": Nvfp4Shape(0, 24_576, 4096),
}
EXPERT_SHAPES = {
    "gate and up": Nvfp4Shape(NUM_EXPERTS, 2 * EXPERT_WIDTH, HIDDEN_SIZE),
    "down": Nvfp4Shape(NUM_EXPERTS, HIDDEN_SIZE, EXPERT_WIDTH),
}
TOKEN_COUNTS = (1, 16, 64, 256, 1216, 8192)
PREFIX_PAGES = 92
SUFFIX_TOKENS = 160
BYTES_PER_WEIGHT = 9 / 16
Row = tuple[object, ...]


def run() -> None:
    """Print the tables of GEMMs, decode attention and fused kernels."""
    header = [
        "GEMM",
        "Tokens",
        "nibbleflow",
        "Humming's own tuning",
        "Dequantized, then cuBLAS",
        "cuBLAS on bf16",
        "Limit",
    ]
    print_table("NVFP4 GEMMs, in µs", header, [*_dense_rows(), *_expert_rows()])
    header = ["Requests", "nibbleflow", "FlashInfer", "FlashInfer in two levels, unmerged", "Limit"]
    print_table("Decoding attention behind a shared prefix, in µs", header, _attention_rows())
    print_table("Fused kernels, in µs", ["Kernel", "Tokens", "nibbleflow", "torch", "Limit"], _fused_rows())


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    """Return a random normal tensor on the GPU."""
    return torch.randn(shape, device="cuda", dtype=dtype)


def random_layers(shape: Nvfp4Shape) -> list[Nvfp4Linear]:
    """Return enough random NVFP4 layers that the L2 cache cannot hold them all."""

    def random_layer() -> Nvfp4Linear:
        codes = torch.randint(-(2**31), 2**31, shape.codes, device="cuda", dtype=torch.int32)
        scales = torch.randint(112, 127, shape.scales, device="cuda", dtype=torch.uint8)
        relative_scales = torch.ones(shape.codes[0], 2, device="cuda")
        global_scale = relative_scales[:, 0] * 5e-6
        tensors = Nvfp4Tensors(codes, scales.view(torch.float8_e4m3fn), global_scale, relative_scales)
        return Nvfp4Linear(shape, tensors)

    return [random_layer() for _ in range(12 if shape.experts else 24)]


def humming_tunings(shape: Nvfp4Shape) -> list[dict[str, Any]]:
    """Return the tuning that Humming itself chooses for each of TOKEN_COUNTS."""
    gemm_type = "indexed" if shape.experts else "dense"
    rows_per_token = TOP_K if shape.experts else 1
    return [
        get_heuristics_config(layer_config(shape), num_tokens * rows_per_token, gemm_type=gemm_type)
        for num_tokens in TOKEN_COUNTS
    ]


def _dense_rows() -> Iterator[Row]:
    for name, shape in DENSE_SHAPES.items():
        layers = random_layers(shape)
        num_weights = shape.rows * shape.columns
        bf16_weights = [normal(shape.rows, shape.columns) for _ in range(12)]
        kernels = compile_humming_kernels(shape, humming_tunings(shape))
        for num_tokens, kernel in zip(TOKEN_COUNTS, kernels, strict=True):
            inputs = normal(num_tokens, shape.columns)
            out = normal(num_tokens, shape.rows)
            yield (
                name,
                num_tokens,
                microseconds([partial(layer.forward, inputs) for layer in layers]),
                _time_humming(kernel, layers, inputs, out),
                microseconds([partial(layer.dequantized_gemm, inputs) for layer in layers]),
                microseconds(
                    [partial(torch.nn.functional.linear, inputs, weight) for weight in bf16_weights]
                ),
                limit(
                    num_weights * BYTES_PER_WEIGHT + inputs.nbytes + out.nbytes, 2 * num_tokens * num_weights
                ),
            )


def _expert_rows() -> Iterator[Row]:
    for name, shape in EXPERT_SHAPES.items():
        layers = random_layers(shape)
        num_weights = shape.rows * shape.columns
        tunings = humming_tunings(shape)
        kernels = compile_humming_kernels(shape, tunings)
        for num_tokens, tuning, kernel in zip(TOKEN_COUNTS, tunings, kernels, strict=True):
            routing = routing_gpu.route(normal(num_tokens, NUM_EXPERTS, dtype=torch.float32), TOP_K, True)
            num_pairs = num_tokens * TOP_K
            # Humming is not timed for sorting the pairs.
            groups = routing_gpu.group_by_expert(routing.experts, NUM_EXPERTS)
            blocks = expert_blocks(groups, num_pairs, tuning["block_shape"][0])._asdict()
            inputs = normal(num_pairs if name == "down" else num_tokens, shape.columns)
            out = normal(num_pairs, shape.rows)
            bytes_read = len(routing.experts.unique()) * num_weights * BYTES_PER_WEIGHT + inputs.nbytes
            yield (
                f"experts' {name}",
                num_tokens,
                microseconds([partial(layer.forward_experts, inputs, routing) for layer in layers]),
                _time_humming(kernel, layers, inputs, out, top_k=num_pairs // len(inputs), **blocks),
                None,
                None,
                limit(bytes_read + out.nbytes, 2 * num_pairs * num_weights),
            )


def _time_humming(
    kernel: torch.Tensor,
    layers: list[Nvfp4Linear],
    inputs: torch.Tensor,
    out: torch.Tensor,
    **launch_args: Any,
) -> float:
    # Humming's own tunings use stream-K, which needs locks.
    launch_args["locks"] = torch.zeros(1 << 16, dtype=torch.int32, device="cuda")
    calls = [
        partial(launch_humming, kernel, layer.shape, layer.tensors, inputs, out, **launch_args)
        for layer in layers
    ]
    return microseconds(calls)


def equal_spans(pages: np.ndarray, length: int) -> Spans:
    """Return a span of `length` tokens for each row of `pages`."""
    num_spans, pages_per_span = pages.shape
    starts = offsets_of(np.full(num_spans, pages_per_span))
    return Spans(pages.reshape(-1), starts, np.full(num_spans, length))


def random_cache(num_pages: int) -> LayerCache:
    """Return one layer's KV cache, filled with random values."""
    keys, values = normal(2, num_pages, NUM_KV_HEADS, PAGE_SIZE, HEAD_DIM)
    return LayerCache(keys, values)


def decode_case(num_decodes: int) -> tuple[AttentionPlan, list[LayerCache]]:
    """Return the plan for decode rows that all share one prefix, and KV caches to run it on."""
    shuffled = np.random.default_rng(0).permutation(num_decodes * SUFFIX_TOKENS // PAGE_SIZE)
    suffix_pages = PREFIX_PAGES + shuffled.reshape(num_decodes, -1)
    suffixes = equal_spans(suffix_pages, SUFFIX_TOKENS)
    prefix = equal_spans(np.arange(PREFIX_PAGES)[None], PREFIX_PAGES * PAGE_SIZE)
    members = np.arange(num_decodes)
    member_starts = np.array([0, num_decodes])
    no_prompts = equal_spans(suffix_pages[:0], 0)
    plan = AttentionPlan(suffixes, prefix, members, member_starts, no_prompts, no_prompts.starts)
    caches = [random_cache(PREFIX_PAGES + suffix_pages.size) for _ in range(24)]
    return plan, caches


def _attention_rows() -> Iterator[Row]:
    shape = AttentionShape(NUM_HEADS, NUM_KV_HEADS, HEAD_DIM, HEAD_DIM**-0.5)

    def time_flashinfer(plan: AttentionPlan, kv_spans: Spans, query_starts: np.ndarray) -> float:
        attention = PrefillAttention(shape, queries.device)
        attend = attention.prepare(plan._replace(prompts=kv_spans, prompt_starts=query_starts), causal=False)
        return microseconds([partial(attend, queries, cache, out) for cache in caches])

    for num_decodes in TOKEN_COUNTS[:-1]:
        plan, caches = decode_case(num_decodes)
        queries = normal(num_decodes, NUM_HEADS, HEAD_DIM)
        out = normal(num_decodes, NUM_HEADS, HEAD_DIM)
        cascade = CascadeAttention(
            shape, queries.device, num_decodes, 128, make_prefix_kernel(shape, queries.dtype)
        )
        attend = cascade.prepare(plan, num_decodes)
        prefix_pages = np.tile(plan.prefixes.pages, (num_decodes, 1))
        page_table = np.hstack([prefix_pages, plan.suffixes.pages.reshape(num_decodes, -1)])
        length = PREFIX_PAGES * PAGE_SIZE + SUFFIX_TOKENS
        row_starts = np.arange(num_decodes + 1)
        bytes_per_token = NUM_KV_HEADS * HEAD_DIM * 4
        suffix_limit = limit(num_decodes * SUFFIX_TOKENS * bytes_per_token)
        prefix_limit = limit(PREFIX_PAGES * PAGE_SIZE * bytes_per_token)
        compute_limit = limit(0, 4 * num_decodes * length * NUM_HEADS * HEAD_DIM)
        yield (
            num_decodes,
            microseconds([partial(attend, queries, cache, out) for cache in caches]),
            time_flashinfer(plan, equal_spans(page_table, length), row_starts),
            time_flashinfer(plan, plan.prefixes, plan.member_starts)
            + time_flashinfer(plan, plan.suffixes, row_starts),
            max(suffix_limit + prefix_limit, compute_limit),
        )


def _fused_rows() -> Iterator[Row]:
    fused_kernels = gpu_kernels()
    torch_kernels = Kernels()
    for num_tokens in (1, 1216):
        for label, name, arguments, moved_bytes in _fused_cases(num_tokens):
            baseline = _argmax if name == "sample" else getattr(torch_kernels, name)
            fused_time = microseconds([partial(getattr(fused_kernels, name), *arguments)])
            torch_time = microseconds([partial(baseline, *arguments)])
            yield label, num_tokens, fused_time, torch_time, limit(moved_bytes)


def _argmax(logits: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
    return logits.argmax(dim=1)


def _fused_cases(num_tokens: int) -> Iterator[tuple[str, str, tuple[Any, ...], int]]:
    """Yield each case's label, field of `Kernels`, arguments, and bytes read and written."""
    residual = normal(num_tokens, HIDDEN_SIZE)
    updates = normal(num_tokens * TOP_K, HIDDEN_SIZE)
    topk_weights = normal(num_tokens, TOP_K).float()
    arguments: tuple[Any, ...] = (residual, updates, topk_weights, normal(HIDDEN_SIZE), 1e-6)
    yield "Expert sum, residual and RMSNorm", "add_norm", arguments, updates.nbytes + 3 * residual.nbytes
    qkv = normal(num_tokens, (NUM_HEADS + 2 * NUM_KV_HEADS) * HEAD_DIM)
    positions = torch.arange(num_tokens, device="cuda").int()
    epilogue = QkvEpilogue(None, None, normal(2 * HEAD_DIM), 1e-6, normal(num_tokens, HEAD_DIM))
    arguments = (qkv, epilogue, positions, positions * PAGE_SIZE, random_cache(num_tokens))
    yield "q/k norm, RoPE and KV write", "rope_and_store_kv", arguments, 2 * qkv.nbytes
    logits = normal(num_tokens, NUM_EXPERTS, dtype=torch.float32)
    yield "Routing and grouping (torch: routing alone)", "route", (logits, TOP_K, True), logits.nbytes
    gate_up = normal(num_tokens * TOP_K, 2 * EXPERT_WIDTH)
    yield "Activation", "act_and_mul", (gate_up, None, None), gate_up.nbytes * 3 // 2
    logits = normal(num_tokens, VOCAB_SIZE, dtype=torch.float32)
    arguments = (logits, logits.new_zeros(num_tokens), positions.repeat(2), positions.clone())
    yield "Greedy sampling (torch: argmax)", "sample", arguments, logits.nbytes
