"""Batch-invariant attention, whose every bit depends only on a token's own query, keys and values.

Each token reads its keys from the first on, a block at a time, in prefill as in decode.
Rows that share a prefix read it together, save their softmax state unrounded, and go on alone.
A block that lies wholly before a token's window changes no bit of that state, so it may be skipped.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nibbleflow.kernels.attention import deterministic_plan
from nibbleflow.kernels.attention.interface import Attend, AttentionPlan
from nibbleflow.kernels.attention.tiles_gpu import load_queries, prefetch_pages, scores_of, shape_constants
from nibbleflow.kernels.integers import next_power_of_2
from nibbleflow.kernels.launch_gpu import pdl_launch_args, pdl_wait
from nibbleflow.kernels.portability import limit_stages
from nibbleflow.kernels.rope import PAGE_SIZE, LayerCache
from nibbleflow.kernels.upload import Uploader
from nibbleflow.models.caches import AttentionShape

JOB_FIELDS = tl.constexpr(deterministic_plan.JOB_FIELDS)
PAGE_TOKENS = tl.constexpr(PAGE_SIZE)
PREFIX = tl.constexpr(deterministic_plan.PREFIX)
RESUME = tl.constexpr(deterministic_plan.RESUME)


class DeterministicConfig(NamedTuple):
    """The launch configuration for one kind of job."""

    block_m: int  # query heads in a job
    num_warps: int
    num_stages: int


BLOCK_TOKENS = 64  # cached tokens in each iteration
TILE_CONFIG = DeterministicConfig(64, 4, 5)
SUFFIX_CONFIG = DeterministicConfig(16, 2, 3)
FEW_SUFFIXES_CONFIG = DeterministicConfig(16, 4, 5)
FEW_SUFFIXES = 32  # counting each KV head's. They leave most of the GPU idle
# Heads of 512 dimensions need more threads for their accumulators, and leave room for fewer stages.
WIDE_TILE_CONFIG = DeterministicConfig(32, 8, 2)
WIDE_SUFFIX_CONFIG = DeterministicConfig(16, 4, 2)
SPARE_PROGRAMS = 16  # for tiles that are not full; any beyond these wait for a program to finish a job


@triton.jit
def _deterministic_attention(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    saved_acc: tl.tensor,
    saved_max_sum: tl.tensor,
    num_jobs_ptr: tl.tensor,
    jobs: tl.tensor,
    members: tl.tensor,
    row_lengths: tl.tensor,
    pages: tl.tensor,
    SCALE: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    GQA_GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    IS_SUFFIX: tl.constexpr,
    PREFETCHES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Run jobs for one KV head, by online softmax in base 2. `deterministic_plan` describes the jobs."""
    lane = tl.arange(0, BLOCK_M)
    column = tl.arange(0, HEAD_DIM)[None, :]
    token = tl.arange(0, BLOCK_N)
    kv_head = tl.program_id(0)
    num_jobs = tl.load(num_jobs_ptr)  # the plan was copied in before the first kernel
    for job_index in range(tl.program_id(1), num_jobs, tl.num_programs(1)):
        job = jobs + job_index * JOB_FIELDS
        num_members = tl.load(job + 1)
        first_page = tl.load(job + 2)
        length = tl.load(job + 3)
        mode = tl.load(job + 6)
        first_borrowed = tl.load(job + 4)
        num_borrowed = tl.load(job + 5)
        lane_mask = lane // GQA_GROUP < num_members
        row = tl.load(members + tl.load(job) + lane // GQA_GROUP, lane_mask, 0)
        query_index = (row * NUM_KV_HEADS + kv_head) * GQA_GROUP + lane % GQA_GROUP
        query_offsets = (query_index.to(tl.int64) * HEAD_DIM)[:, None] + column
        if PREFETCHES:
            own_length = length - num_borrowed * PAGE_TOKENS
            prefetch_pages(
                keys,
                values,
                pages + first_page,
                own_length,
                kv_head,
                NUM_KV_HEADS,
                HEAD_DIM,
                ROPE_DIM,
                USE_PDL,
            )
        pdl_wait(USE_PDL)
        q, rope_q = load_queries(queries, query_index, lane_mask, HEAD_DIM, ROPE_DIM)
        causal_length = length - tl.maximum(
            tl.where(mode == PREFIX, 0, num_members) - 1 - lane // GQA_GROUP, 0
        )
        if IS_SUFFIX:
            resumed = lane // GQA_GROUP < tl.where(mode == RESUME, num_members, 0)
            acc = tl.load(saved_acc + query_offsets, resumed[:, None], 0)
            row_max = tl.load(saved_max_sum + 2 * query_index, resumed, -1e30)
            row_sum = tl.load(saved_max_sum + 2 * query_index + 1, resumed, 0)
        else:
            acc = tl.zeros([BLOCK_M, HEAD_DIM], tl.float32)
            row_max = tl.full([BLOCK_M], -1e30, tl.float32)
            row_sum = tl.zeros([BLOCK_M], tl.float32)
        first_token = 0
        if WINDOW:
            in_prefix = lane // GQA_GROUP < tl.where(mode == PREFIX, num_members, 0)
            whole_length = tl.load(row_lengths + row, in_prefix, 0)
            first_seen = tl.where(in_prefix, whole_length, causal_length) - WINDOW
            first_token = tl.maximum(tl.min(tl.where(lane_mask, first_seen, length)), 0) // BLOCK_N * BLOCK_N
        for start in range(first_token, length, BLOCK_N):
            token_mask = start + token < length
            page_index = (start + token) // PAGE_TOKENS
            page_index += tl.where(page_index < num_borrowed, first_borrowed, first_page - num_borrowed)
            page = tl.load(pages + page_index, token_mask, 0)
            scores, kv, kv_offsets = scores_of(
                q, rope_q, keys, values, page, kv_head, token_mask, NUM_KV_HEADS, ROPE_DIM
            )
            is_earlier = (start + token)[None, :] < causal_length[:, None]
            if WINDOW:
                is_seen = is_earlier & ((start + token)[None, :] >= first_seen[:, None])
                scores = tl.where(is_seen, scores, float("-inf"))
            else:
                scores = tl.where(is_earlier, scores, -1e30)
            new_max = tl.maximum(row_max, tl.max(scores, axis=1) * SCALE)
            weights = tl.exp2(tl.fma(scores, SCALE, -new_max[:, None]))
            rescale = tl.exp2(row_max - new_max)
            # The order of a sum across threads follows the tile's shape, so it is made in fixed point.
            fixed_point_sum = tl.sum((weights + 1).to(tl.int32, bitcast=True) - 0x3F800000, axis=1)
            row_max = new_max
            row_sum = tl.fma(row_sum, rescale, fixed_point_sum.to(tl.float32) * 2.0**-23)
            if not ROPE_DIM:
                kv = tl.load(values + kv_offsets, token_mask[:, None], 0.0, cache_modifier=".cg").to(q.dtype)
            acc = tl.dot(weights.to(q.dtype), kv, acc * rescale[:, None])
        if mode == PREFIX:
            tl.store(saved_acc + query_offsets, acc, lane_mask[:, None])
            tl.store(saved_max_sum + 2 * query_index, row_max, lane_mask)
            tl.store(saved_max_sum + 2 * query_index + 1, row_sum, lane_mask)
        else:
            tl.store(out + query_offsets, acc / row_sum[:, None], lane_mask[:, None])
    pdl_wait(USE_PDL)  # for a program without a job


class DeterministicAttention:
    """The GPU attention backend of deterministic mode, which uses one kernel for prefill and decode."""

    def __init__(
        self,
        shape: AttentionShape,
        device: torch.device,
        max_decodes: int,
        max_pages: int,
        max_prefill_tokens: int,
    ) -> None:
        """Allocate the workspace. `max_pages` is the most for one request."""
        self._constants = shape_constants(shape)
        self._head_dim = shape.head_dim
        self._num_kv_heads = int(self._constants["NUM_KV_HEADS"])
        self._gqa_group = shape.heads // self._num_kv_heads
        self._block_n = BLOCK_TOKENS // 2 if shape.head_dim > 128 else BLOCK_TOKENS
        self._saved_acc = torch.zeros(max_decodes, shape.heads, shape.head_dim, device=device)
        self._saved_max_sum = torch.zeros(max_decodes, shape.heads, 2, device=device)
        tables_size = (2 * max_decodes + max_prefill_tokens) * (deterministic_plan.JOB_FIELDS + 2)
        self._uploader = Uploader(device, tables_size + max_decodes * max_pages + 64)

    def prepare(self, plan: AttentionPlan, num_decodes: int) -> Attend:
        """Upload one step's jobs, and return the function that every layer calls."""
        min_block_m = next_power_of_2(self._gqa_group)
        are_few = num_decodes * self._num_kv_heads <= FEW_SUFFIXES and self._head_dim <= 128
        configs = (TILE_CONFIG, FEW_SUFFIXES_CONFIG if are_few else SUFFIX_CONFIG)
        if self._head_dim > 256:
            configs = (WIDE_TILE_CONFIG, WIDE_SUFFIX_CONFIG)
        tile_config, suffix_config = (
            each._replace(block_m=max(each.block_m, min_block_m)) for each in configs
        )
        tile_rows = tile_config.block_m // self._gqa_group
        jobs = deterministic_plan.list_jobs(plan, num_decodes, tile_rows, self._block_n // PAGE_SIZE)
        num_tiles, tiles, num_suffixes, suffixes, members, row_lengths, pages = self._uploader.send(jobs)
        prefill_programs = len(jobs.tiles) - num_decodes
        max_groups = num_decodes // 2  # it takes two rows to share a prefix
        prefix_programs = min(max_groups, num_decodes // tile_rows + SPARE_PROGRAMS)
        launches = []
        if tile_programs := prefill_programs + prefix_programs:
            launches.append((tile_programs, num_tiles, tiles, tile_config, False))
        if num_decodes:
            launches.append((num_decodes, num_suffixes, suffixes, suffix_config, True))

        def attend(queries: torch.Tensor, cache: LayerCache) -> torch.Tensor:
            out = queries.new_empty(*queries.shape[:2], self._head_dim)
            for num_programs, num_jobs, job_table, config, is_suffix in launches:
                _deterministic_attention[(self._num_kv_heads, num_programs)](
                    queries,
                    cache.keys,
                    cache.values,
                    out,
                    self._saved_acc,
                    self._saved_max_sum,
                    num_jobs,
                    job_table,
                    members,
                    row_lengths,
                    pages,
                    **self._constants,
                    BLOCK_N=self._block_n,
                    BLOCK_M=config.block_m,
                    IS_SUFFIX=is_suffix,
                    PREFETCHES=is_suffix and are_few,
                    num_warps=config.num_warps,
                    num_stages=limit_stages(config.num_stages),
                    **pdl_launch_args(),
                )
            return out

        return attend
