"""Each kernel beside its library peer and the card's limit, at Qwen3-30B-A3B's shapes."""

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
from nibbleflow.kernels.gemm.humming_gpu import humming_kernels, launch_humming, layer_config
from nibbleflow.kernels.gemm.nvfp4_gpu import Nvfp4Linear
from nibbleflow.kernels.gemm.nvfp4_layout import Nvfp4Shape, Nvfp4Tensors
from nibbleflow.kernels.rope import PAGE_SIZE, LayerCache, QkvEpilogue
from nibbleflow.kernels.suite import Kernels, gpu_kernels
from nibbleflow.kernels.upload import offsets_of

HIDDEN = 2048
HEADS = 32
KV_HEADS = 4
DIM = 128
EXPERTS = 128
CHOSEN = 8
WIDTH = 768
VOCABULARY = 151_936
DENSE = {"qkv": Nvfp4Shape(0, 5120, HIDDEN), "output": Nvfp4Shape(0, HIDDEN, 4096)}
DENSE["an 8B model's gate and up"] = Nvfp4Shape(0, 24_576, 4096)
SPARSE = {"gate and up": Nvfp4Shape(EXPERTS, 2 * WIDTH, HIDDEN), "down": Nvfp4Shape(EXPERTS, HIDDEN, WIDTH)}
TOKENS = (1, 16, 64, 256, 1216, 8192)
PREFIX_PAGES = 92
TAIL_TOKENS = 160
BYTES_PER_WEIGHT = 9 / 16
Row = tuple[object, ...]


def run() -> None:
    header = [
        "Product",
        "Tokens",
        "nibbleflow",
        "Humming's own tuning",
        "Widened, then cuBLAS",
        "cuBLAS on bf16",
        "Limit",
    ]
    print_table("NVFP4 products, in µs", header, [*_dense_rows(), *_expert_rows()])
    header = ["Requests", "nibbleflow", "FlashInfer", "FlashInfer in two levels, unmerged", "Limit"]
    print_table("Decoding attention behind a shared prefix, in µs", header, _attention_rows())
    print_table("Fused kernels, in µs", ["Kernel", "Tokens", "nibbleflow", "torch", "Limit"], _fused_rows())


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def random_matrices(shape: Nvfp4Shape) -> list[Nvfp4Linear]:
    def one() -> Nvfp4Linear:
        codes = torch.randint(-(2**31), 2**31, shape.codes, device="cuda", dtype=torch.int32)
        scales = torch.randint(112, 127, shape.scales, device="cuda", dtype=torch.uint8)
        relative_scales = torch.ones(shape.codes[0], 2, device="cuda")
        return Nvfp4Linear(
            shape,
            Nvfp4Tensors(
                codes, scales.view(torch.float8_e4m3fn), relative_scales[:, 0] * 5e-6, relative_scales
            ),
        )

    return [one() for _ in range(12 if shape.experts else 24)]


def humming_tunings(shape: Nvfp4Shape) -> list[dict[str, Any]]:
    kind, rows = ("indexed", CHOSEN) if shape.experts else ("dense", 1)
    return [get_heuristics_config(layer_config(shape), tokens * rows, gemm_type=kind) for tokens in TOKENS]


def _dense_rows() -> Iterator[Row]:
    for name, shape in DENSE.items():
        matrices = random_matrices(shape)
        weights = shape.rows * shape.columns
        plain = [normal(shape.rows, shape.columns) for _ in range(12)]
        for tokens, peer in zip(TOKENS, humming_kernels(shape, humming_tunings(shape)), strict=True):
            inputs = normal(tokens, shape.columns)
            out = normal(tokens, shape.rows)
            yield (
                *(name, tokens),
                microseconds([partial(matrix.forward, inputs) for matrix in matrices]),
                _time_humming(peer, matrices, inputs, out),
                microseconds([partial(matrix.widened, inputs) for matrix in matrices]),
                microseconds([partial(torch.nn.functional.linear, inputs, weight) for weight in plain]),
                limit(weights * BYTES_PER_WEIGHT + inputs.nbytes + out.nbytes, 2 * tokens * weights),
            )


def _expert_rows() -> Iterator[Row]:
    for name, shape in SPARSE.items():
        matrices = random_matrices(shape)
        weights = shape.rows * shape.columns
        tunings = humming_tunings(shape)
        for tokens, tuning, peer in zip(TOKENS, tunings, humming_kernels(shape, tunings), strict=True):
            routing = routing_gpu.route(normal(tokens, EXPERTS, dtype=torch.float32), CHOSEN, True)
            pairs = tokens * CHOSEN
            blocks = _humming_blocks(routing.experts, tuning["block_shape"][0])
            inputs = normal(pairs if name == "down" else tokens, shape.columns)
            out = normal(pairs, shape.rows)
            read = len(routing.experts.unique()) * weights * BYTES_PER_WEIGHT + inputs.nbytes
            yield (
                *(f"experts' {name}", tokens),
                microseconds([partial(matrix.forward_experts, inputs, routing) for matrix in matrices]),
                _time_humming(peer, matrices, inputs, out, top_k=pairs // len(inputs), **blocks),
                *(None, None),
                limit(read + out.nbytes, 2 * pairs * weights),
            )


def _time_humming(
    kernel: torch.Tensor, matrices: list[Nvfp4Linear], *data: torch.Tensor, **more: Any
) -> float:
    more["locks"] = torch.zeros(1 << 16, dtype=torch.int32, device="cuda")  # its own tunings use stream-K
    return microseconds(
        [partial(launch_humming, kernel, m.shape, m.tensors, *data, **more) for m in matrices]
    )


def _humming_blocks(experts: torch.Tensor, size: int) -> dict[str, torch.Tensor]:
    """Pairs sorted by expert, each expert's run padded to whole blocks. Not part of Humming's time."""
    chosen = experts.flatten().cpu()
    pairs = list[int]()
    owners = list[int]()
    for expert in range(EXPERTS):
        own = (chosen == expert).nonzero()[:, 0].tolist()
        pairs += own + [len(chosen)] * (-len(own) % size)
        owners += [expert] * -(-len(own) // size)
    lists = {"sorted_ids": pairs, "expert_ids": owners, "num_tokens_padded": [len(pairs)]}
    return {name: torch.tensor(values, dtype=torch.int32, device="cuda") for name, values in lists.items()}


def spans(pages: np.ndarray, length: int) -> Spans:
    return Spans(
        pages.reshape(-1), offsets_of(np.full(len(pages), pages.shape[1])), np.full(len(pages), length)
    )


def decoding_case(rows: int) -> tuple[AttentionPlan, list[LayerCache]]:
    own = PREFIX_PAGES + np.random.default_rng(0).permutation(rows * TAIL_TOKENS // PAGE_SIZE).reshape(
        rows, -1
    )
    prefix = spans(np.arange(PREFIX_PAGES)[None], PREFIX_PAGES * PAGE_SIZE)
    nothing = spans(own[:0], 0)
    plan = AttentionPlan(
        spans(own, TAIL_TOKENS), prefix, np.arange(rows), np.array([0, rows]), nothing, nothing.starts
    )
    return plan, [
        LayerCache(*normal(2, PREFIX_PAGES + own.size, KV_HEADS, PAGE_SIZE, DIM)) for _ in range(24)
    ]


def _attention_rows() -> Iterator[Row]:
    def flashinfer(plan: AttentionPlan, seen: Spans, starts: np.ndarray) -> float:
        attention = PrefillAttention(queries.device, HEADS, KV_HEADS, DIM, DIM**-0.5)
        wrapper = attention.prepare(plan._replace(prompts=seen, prompt_starts=starts), causal=False)
        return microseconds([partial(wrapper.run, queries, tuple(cache), out=out) for cache in caches])

    for rows in TOKENS[:-1]:
        (plan, caches) = decoding_case(rows)
        queries = normal(rows, HEADS, DIM)
        out = normal(rows, HEADS, DIM)
        ours = CascadeAttention(caches[0].keys, HEADS, DIM**-0.5, rows, 128).prepare(plan, rows)
        whole = np.hstack([np.tile(plan.shared.pages, (rows, 1)), plan.own.pages.reshape(rows, -1)])
        length = PREFIX_PAGES * PAGE_SIZE + TAIL_TOKENS
        each = np.arange(rows + 1)
        tails = limit(rows * TAIL_TOKENS * KV_HEADS * DIM * 4)
        yield (
            rows,
            microseconds([partial(ours, queries, cache, out) for cache in caches]),
            flashinfer(plan, spans(whole, length), each),
            flashinfer(plan, plan.shared, plan.member_starts) + flashinfer(plan, plan.own, each),
            max(
                tails + limit(PREFIX_PAGES * PAGE_SIZE * KV_HEADS * DIM * 4),
                limit(0, 4 * rows * length * HEADS * DIM),
            ),
        )


def _fused_rows() -> Iterator[Row]:
    ours = gpu_kernels()
    plain = Kernels()
    for tokens in (1, 1216):
        for label, kernel, arguments, moved in _fused_cases(tokens):
            peer = (lambda logits, *_: logits.argmax(dim=1)) if kernel == "sample" else getattr(plain, kernel)
            times = [microseconds([partial(run, *arguments)]) for run in (getattr(ours, kernel), peer)]
            yield label, tokens, *times, limit(moved)


def _fused_cases(tokens: int) -> Iterator[tuple[str, str, tuple[Any, ...], int]]:
    residual = normal(tokens, HIDDEN)
    updates = normal(tokens * CHOSEN, HIDDEN)
    topk_weights = normal(tokens, CHOSEN).float()
    arguments: tuple[Any, ...] = (residual, updates, topk_weights, normal(HIDDEN), 1e-6)
    yield "Expert sum, residual and RMSNorm", "add_norm", arguments, updates.nbytes + 3 * residual.nbytes
    qkv = normal(tokens, (HEADS + 2 * KV_HEADS) * DIM)
    places = torch.arange(tokens, device="cuda").int()
    transform = QkvEpilogue(None, None, normal(2 * DIM), 1e-6, normal(tokens, DIM))
    arguments = (
        qkv,
        transform,
        places,
        places * PAGE_SIZE,
        LayerCache(*normal(2, tokens, KV_HEADS, PAGE_SIZE, DIM)),
    )
    yield "q/k norm, RoPE and KV write", "rope_and_store_kv", arguments, 2 * qkv.nbytes
    logits = normal(tokens, EXPERTS, dtype=torch.float32)
    yield "Routing and grouping (torch: routing alone)", "route", (logits, CHOSEN, True), logits.nbytes
    gate_up = normal(tokens * CHOSEN, 2 * WIDTH)
    yield "Activation", "silu_and_mul", (gate_up, None, None), gate_up.nbytes * 3 // 2
    logits = normal(tokens, VOCABULARY, dtype=torch.float32)
    arguments = (logits, logits.new_zeros(tokens), places.repeat(2), places.clone())
    yield "Greedy sampling (torch: argmax)", "sample", arguments, logits.nbytes
