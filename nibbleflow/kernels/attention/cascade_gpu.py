"""Cascade attention for decode rows, which reads a shared prefix once for all the rows that share it."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from nibbleflow.kernels.attention import cascade_plan
from nibbleflow.kernels.attention.cascade_kernels_gpu import (
    attend_prefixes,
    attend_suffixes,
    merge_partials,
    merge_states,
)
from nibbleflow.kernels.attention.interface import AttendInto, AttentionPlan
from nibbleflow.kernels.attention.tiles_gpu import shape_constants
from nibbleflow.kernels.attention.window import within_window
from nibbleflow.kernels.integers import ceil_div, next_power_of_2
from nibbleflow.kernels.launch_gpu import pdl_launch_args
from nibbleflow.kernels.portability import limit_stages, uses_portable_kernels
from nibbleflow.kernels.rope import LayerCache
from nibbleflow.kernels.upload import Uploader
from nibbleflow.models.caches import AttentionShape


class CascadeConfig(NamedTuple):
    """The launch configuration of a cascade kernel."""

    block_n: int  # cached tokens in each iteration
    num_warps: int
    num_stages: int


class PrefixKernel(NamedTuple):
    """A kernel for the work items, and what `plan_cascade` must know about it."""

    launch: Callable[..., object]  # takes the tensors of `attend_prefixes`
    tile_rows: int
    divided_heads: int


PREFIX_BLOCK_M = 64
PREFIX_CONFIG = CascadeConfig(64, 4, 5)  # one program for each SM leaves room for the suffix kernel
SMALL_PREFIX_CONFIG = CascadeConfig(64, 8, 3)  # where all rows fit in one tile of the smallest size
# Each key is the largest number of suffix programs per SM that its configuration is used for.
SUFFIX_CONFIGS = {
    1: CascadeConfig(128, 4, 3),
    3: CascadeConfig(32, 2, 2),
    math.inf: CascadeConfig(16, 1, 3),
}
# Heads of 512 dimensions need more threads for their accumulators, and leave room for fewer stages.
WIDE_PREFIX_CONFIG = CascadeConfig(32, 8, 2)
WIDE_SUFFIX_CONFIG = CascadeConfig(16, 4, 3)
MERGE_BLOCK_M = 16
MIN_DIVIDED_SUFFIXES_PER_SM = 22  # with more, prefixes and suffixes each get SMs of their own
MAX_WAITING_SUFFIXES_PER_SM = 2  # so few wait for the prefixes, and do their own merging
MAX_SPREAD_SUFFIXES_PER_SM = 0.25  # so few are split over the idle SMs


class CascadeAttention:
    """Plans and launches the cascade kernels, and owns their workspace."""

    def __init__(
        self,
        shape: AttentionShape,
        device: torch.device,
        max_decodes: int,
        max_pages: int,
        prefix_kernel: PrefixKernel | None = None,
    ) -> None:
        """Allocate the workspace. `max_pages` is the most for one request."""
        self._prefix_kernel = prefix_kernel
        self._shape = shape
        self._constants = shape_constants(shape)
        self._num_kv_heads = int(self._constants["NUM_KV_HEADS"])
        self._gqa_group = shape.heads // self._num_kv_heads
        if device.type == "cuda":
            self._num_sms = torch.cuda.get_device_properties(device).multi_processor_count
        else:
            self._num_sms = 8  # in Triton's interpreter
        self._suffix_block_m = max(16, next_power_of_2(self._gqa_group))
        is_tight = shape.head_dim > 256 and uses_portable_kernels()  # for shared memory
        self._prefix_block_m = max(PREFIX_BLOCK_M // 2 if is_tight else PREFIX_BLOCK_M, self._suffix_block_m)
        self._target_items = max(1, self._num_sms // self._num_kv_heads)

        max_tile_rows = prefix_kernel.tile_rows if prefix_kernel else self._prefix_block_m // self._gqa_group
        max_partials = cascade_plan.max_partials(max_decodes, self._target_items, max_tile_rows)
        partial_dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        self._partials = torch.zeros(
            max_partials, shape.heads, shape.head_dim, dtype=partial_dtype, device=device
        )
        self._partial_lse = torch.zeros(max_partials, shape.heads, device=device)
        self._suffix_lse = torch.zeros(max_decodes, shape.heads, device=device)
        max_items = cascade_plan.max_items(max_decodes, self._target_items)
        tables_size = max_items * cascade_plan.ITEM_FIELDS + (cascade_plan.ROW_FIELDS + 4) * max_decodes
        self._uploader = Uploader(device, tables_size + max_decodes * max_pages + 64)

    def prepare(self, plan: AttentionPlan, num_decodes: int) -> AttendInto:
        """Upload one step's plan, and return a function of (queries, cache, out) for every layer to call."""
        plan = within_window(plan, self._shape.window)
        suffixes_per_sm = num_decodes * self._num_kv_heads / self._num_sms
        spreads = suffixes_per_sm <= MAX_SPREAD_SUFFIXES_PER_SM
        prefix_config, suffix_config = _choose_configs(self._shape.head_dim, suffixes_per_sm)
        if self._prefix_kernel and suffixes_per_sm > MIN_DIVIDED_SUFFIXES_PER_SM:
            prefixes = self._prefix_kernel
        else:
            prefixes = self._triton_prefixes(num_decodes, prefix_config, spreads)
        tables = cascade_plan.plan_cascade(
            plan, num_decodes, prefixes.tile_rows, self._target_items, spreads, prefixes.divided_heads
        )
        counts, items, members, row_table, pages = self._uploader.send(tables)
        suffix_lse = self._suffix_lse if suffixes_per_sm > MAX_WAITING_SUFFIXES_PER_SM else None
        _, num_heads, head_dim = self._partials.shape

        def attend(queries: torch.Tensor, cache: LayerCache, out: torch.Tensor) -> None:
            prefixes.launch(
                queries, *cache, self._partials, self._partial_lse, counts, items, members, row_table, pages
            )
            if spreads:
                merge_partials[(num_heads, num_decodes)](
                    self._partials,
                    self._partial_lse,
                    row_table,
                    out,
                    HEAD_DIM=head_dim,
                    MAX_PARTIALS=2 * cascade_plan.MAX_SPLITS,
                    num_warps=ceil_div(head_dim, 128),
                    **pdl_launch_args(),
                )
                return
            attend_suffixes[(self._num_kv_heads, num_decodes)](
                queries,
                cache.keys,
                cache.values,
                self._partials,
                self._partial_lse,
                row_table,
                pages,
                out,
                suffix_lse,
                **self._constants,
                BLOCK_M=self._suffix_block_m,
                BLOCK_N=suffix_config.block_n,
                num_warps=suffix_config.num_warps,
                num_stages=limit_stages(suffix_config.num_stages),
                **pdl_launch_args(),
            )
            if suffix_lse is not None:
                merge_states[(ceil_div(num_heads, MERGE_BLOCK_M), num_decodes)](
                    self._partials,
                    self._partial_lse,
                    row_table,
                    out,
                    suffix_lse,
                    NUM_HEADS=num_heads,
                    HEAD_DIM=head_dim,
                    BLOCK_M=MERGE_BLOCK_M,
                    **pdl_launch_args(),
                )

        return attend

    def _triton_prefixes(self, num_decodes: int, config: CascadeConfig, spreads: bool) -> PrefixKernel:
        """Configure `attend_prefixes`, which shares every SM with the suffixes."""
        block_m = self._prefix_block_m
        if num_decodes * self._gqa_group <= self._suffix_block_m and self._shape.head_dim <= 128:
            block_m = self._suffix_block_m
            config = SMALL_PREFIX_CONFIG
        launch = partial(
            attend_prefixes[(self._num_sms,)],
            **self._constants,
            BLOCK_M=block_m,
            BLOCK_N=config.block_n,
            PREFETCHES=spreads,
            num_warps=config.num_warps,
            num_stages=limit_stages(config.num_stages),
            **pdl_launch_args(),
        )
        return PrefixKernel(launch, block_m // self._gqa_group, divided_heads=0)


def _choose_configs(head_dim: int, suffixes_per_sm: float) -> tuple[CascadeConfig, CascadeConfig]:
    """Return the launch configurations for prefixes and for suffixes."""
    if head_dim > 256:
        return WIDE_PREFIX_CONFIG, WIDE_SUFFIX_CONFIG
    suffix_config = next(config for limit, config in SUFFIX_CONFIGS.items() if suffixes_per_sm <= limit)
    if head_dim <= 128:
        return PREFIX_CONFIG, suffix_config
    # Whole tiles would outgrow shared memory.
    return (
        PREFIX_CONFIG._replace(block_n=PREFIX_CONFIG.block_n // 2),
        suffix_config._replace(block_n=max(16, suffix_config.block_n // 2)),
    )
