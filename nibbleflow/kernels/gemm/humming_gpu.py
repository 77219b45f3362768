"""NVFP4 GEMMs by the Humming library, whose weight layout our own kernels read too."""

import json
from collections.abc import Iterable
from functools import cache
from typing import Any
from unittest.mock import patch

import torch

from nibbleflow.kernels.gemm.nvfp4_layout import Nvfp4Shape, Nvfp4Tensors

# Humming marks two functions for torch.compile, which we never use, and whose import takes three seconds.
with patch.object(torch.compiler, "assume_constant_result", lambda function: function):
    from humming import ops
    from humming.config import LayerConfig
    from humming.kernel.humming import HummingKernel
    from humming.schema.modelopt import ModeloptNvfp4WeightSchema
    from humming.transform import prepare_layer_config, transform_humming_tensors
    from humming.tune import get_heuristics_config


@cache
def layer_config(shape: Nvfp4Shape) -> LayerConfig:
    """Describe an NVFP4 matrix with bf16 inputs to Humming."""
    schema = ModeloptNvfp4WeightSchema().to_humming_schema(torch.bfloat16)
    # Passed as the multiples to pad to, which gives these very sizes.
    padded_rows, padded_columns = shape.padded
    return prepare_layer_config(
        shape.rows,
        shape.columns,
        schema,
        None,
        shape.experts,
        padded_rows,
        padded_columns,
        torch_dtype=torch.bfloat16,
    )


def repack(shape: Nvfp4Shape, codes: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Convert a checkpoint's codes and scales to Humming's layout. Both lead with a dimension for experts."""
    stored = {"weight": codes.view(torch.int32), "weight_scale": scales}
    if not shape.experts:
        stored = {name: tensor[0] for name, tensor in stored.items()}
    stored["weight_scale_2"] = torch.ones(len(codes), device=codes.device)
    packed = transform_humming_tensors(layer_config(shape), stored)
    return packed["weight"].view(shape.codes), packed["weight_scale"].view(shape.scales)


def invariant_tuning(shape: Nvfp4Shape, num_rows: int) -> dict[str, Any]:
    """Return Humming's own tuning for this card, among those whose bits do not depend on the batch."""
    return get_heuristics_config(
        layer_config(shape), num_rows, use_batch_invariant=True, gemm_type=_gemm_type(shape)
    )


def _gemm_type(shape: Nvfp4Shape) -> str:
    return "indexed" if shape.experts else "dense"


def compile_humming_kernels(
    shape: Nvfp4Shape, tunings: Iterable[dict[str, Any]], is_invariant: bool = False
) -> list[torch.Tensor]:
    """Compile a kernel for each tuning in parallel, and return the handles that `launch_humming` takes."""
    compute_config = json.dumps({"gemm_type": _gemm_type(shape), "use_batch_invariant": is_invariant})
    tuning_config = json.dumps([[0, 1 << 30, tuning] for tuning in tunings])
    handles = HummingKernel.prepare_kernels(layer_config(shape).to_str(), compute_config, tuning_config)
    return list(handles.view(-1, 4))


def launch_humming(
    kernel: torch.Tensor,
    shape: Nvfp4Shape,
    tensors: Nvfp4Tensors,
    inputs: torch.Tensor,
    out: torch.Tensor,
    **launch_args: Any,
) -> torch.Tensor:
    """Run a compiled Humming GEMM on `inputs`, writing to `out`."""
    expert_index = slice(None) if shape.experts else 0
    weights = {
        "weight": tensors.codes[expert_index],
        "weight_scale": tensors.scales[expert_index],
        "weight_scale_2": tensors.global_scale,
    }
    return ops.launch_kernel(configs=kernel, inputs=inputs, outputs=out, **weights, **launch_args)
