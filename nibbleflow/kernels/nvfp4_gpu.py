"""Products with weights that stay in NVFP4: Humming, and our own kernel for a few rows."""

import json
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from humming import ops
from humming.config import LayerConfig
from humming.kernel.humming import HummingKernel
from humming.schema.modelopt import ModeloptNvfp4WeightSchema
from humming.transform import prepare_layer_config, transform_humming_tensors

from nibbleflow.kernels import tiles
from nibbleflow.kernels.nvfp4_layout import BLOCK, TILE_ROWS, Nvfp4Shape, Nvfp4Tensors
from nibbleflow.kernels.nvrtc_gpu import CudaKernel
from nibbleflow.kernels.routing import Blocks, Routing


@cache
def layer_config(shape: Nvfp4Shape) -> LayerConfig:
    schema = ModeloptNvfp4WeightSchema().to_humming_schema(torch.bfloat16)
    rows, columns = shape.padded  # each is its own multiple
    return prepare_layer_config(
        shape.rows, shape.columns, schema, None, shape.experts, rows, columns, torch_dtype=torch.bfloat16
    )


def repack(shape: Nvfp4Shape, codes: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """From a checkpoint's order, with a leading dimension for experts, to the kernels'."""
    stored = {"weight": codes.view(torch.int32), "weight_scale": scales}
    if not shape.experts:
        stored = {name: tensor[0] for name, tensor in stored.items()}
    stored["weight_scale_2"] = torch.ones(len(codes), device=codes.device)
    packed = transform_humming_tensors(layer_config(shape), stored)
    return packed["weight"].view(shape.codes), packed["weight_scale"].view(shape.scales)


@cache
def _sm_count() -> int:
    return torch.cuda.get_device_properties().multi_processor_count


@cache
def skinny_kernel(schedule: tiles.Skinny) -> CudaKernel:
    defines = {name.upper(): value for name, value in schedule._asdict().items()}
    return CudaKernel("skinny_gemm", defines, threads=32 * schedule.warps)


def humming_kernels(shape: Nvfp4Shape, tunings: Iterable[dict[str, Any]]) -> list[torch.Tensor]:
    """Compiles in parallel, and returns what `launch_kernel` takes for each tuning."""
    compute = json.dumps({"gemm_type": "indexed" if shape.experts else "dense"})
    ladder = json.dumps([[0, 1 << 30, tuning] for tuning in tunings])
    return list(HummingKernel.prepare_kernels(layer_config(shape).to_str(), compute, ladder).view(-1, 4))


@cache
def compiled_tiles(shape: Nvfp4Shape) -> dict[Any, torch.Tensor]:
    tunings: dict[Any, dict[str, Any]]
    if shape.experts:
        tunings = {size: tiles.humming_experts(size, shape.padded[0]) for size in tiles.EXPERT_BLOCKS[1:]}
    else:
        tunings = {tile: tiles.humming_dense(tile) for tile in tiles.DENSE_TILES}
    return dict(zip(tunings, humming_kernels(shape, tunings.values()), strict=True))


_dense_tile = cache(tiles.dense_tile)


class Nvfp4Matrix:
    def __init__(self, shape: Nvfp4Shape, tensors: Nvfp4Tensors) -> None:
        self.shape, self.tensors, self.gains = shape, tensors, tensors.gains
        lead = slice(None) if shape.experts else 0
        self._humming = {"weight": tensors.codes[lead], "weight_scale": tensors.scales[lead]}

    def multiply(self, inputs: torch.Tensor) -> torch.Tensor:
        if len(inputs) <= tiles.SKINNY_ROWS:
            return self.skinny(inputs, len(inputs), None)
        tile = _dense_tile(len(inputs), self.shape.rows, _sm_count())
        return self.humming(compiled_tiles(self.shape)[tile], inputs, len(inputs), None)

    def multiply_experts(self, inputs: torch.Tensor, routing: Routing) -> torch.Tensor:
        blocks, pairs = routing.blocks, routing.experts.numel()
        assert blocks is not None
        if blocks.size <= tiles.EXPERT_BLOCKS[0]:
            return self.skinny(inputs, pairs, blocks)
        return self.humming(compiled_tiles(self.shape)[blocks.size], inputs, pairs, blocks)

    def humming(
        self, kernel: torch.Tensor, inputs: torch.Tensor, pairs: int, blocks: Blocks | None, **more: Any
    ) -> torch.Tensor:
        return ops.launch_kernel(
            configs=kernel,
            inputs=inputs,
            outputs=inputs.new_empty(pairs, self.shape.rows),
            weight_scale_2=self.tensors.global_scale,
            sorted_ids=blocks and blocks.pairs,
            expert_ids=blocks and blocks.experts,
            num_tokens_padded=blocks and blocks.padded_pairs,
            top_k=pairs // len(inputs),
            **self._humming,
            **more,
        )

    def skinny(
        self, inputs: torch.Tensor, pairs: int, blocks: Blocks | None, schedule: tiles.Skinny | None = None
    ) -> torch.Tensor:
        (_, rows, columns), (codes, scales, global_scale, _) = self.shape, self.tensors
        size = blocks.size if blocks else min(pairs, 8 * schedule.octets if schedule else 16)
        count = len(blocks.experts) if blocks else -(-pairs // size)
        schedule = schedule or tiles.skinny_schedule(count, size, rows, columns, _sm_count())
        out = inputs.new_empty(pairs, rows)
        skinny_kernel(schedule).launch(
            (-(-rows // TILE_ROWS) * schedule.cluster, count),
            (inputs, codes, scales, global_scale, out, *(blocks[1:] if blocks else [None] * 3)),
            (
                *(pairs, size, pairs // len(inputs), rows, columns // BLOCK),
                *(codes.shape[1], scales.shape[1], scales.shape[2] // TILE_ROWS),
            ),
        )
        return out
