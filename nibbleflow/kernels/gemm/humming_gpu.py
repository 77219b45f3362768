"""NVFP4 products by Humming, whose weight layout our own kernels read too."""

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

from nibbleflow.kernels.gemm.nvfp4_layout import Nvfp4Shape, Nvfp4Tensors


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


def humming_kernels(shape: Nvfp4Shape, tunings: Iterable[dict[str, Any]]) -> list[torch.Tensor]:
    """Compiles in parallel, and returns what `launch_kernel` takes for each tuning."""
    compute = json.dumps({"gemm_type": "indexed" if shape.experts else "dense"})
    ladder = json.dumps([[0, 1 << 30, tuning] for tuning in tunings])
    return list(HummingKernel.prepare_kernels(layer_config(shape).to_str(), compute, ladder).view(-1, 4))


def launch_humming(
    kernel: torch.Tensor,
    shape: Nvfp4Shape,
    tensors: Nvfp4Tensors,
    inputs: torch.Tensor,
    out: torch.Tensor,
    **more: Any,
) -> torch.Tensor:
    lead = slice(None) if shape.experts else 0
    weights = {
        "weight": tensors.codes[lead],
        "weight_scale": tensors.scales[lead],
        "weight_scale_2": tensors.global_scale,
    }
    return ops.launch_kernel(configs=kernel, inputs=inputs, outputs=out, **weights, **more)
