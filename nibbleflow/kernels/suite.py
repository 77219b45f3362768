"""The set of operations that a device runs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from nibbleflow.kernels import activation, input_rounding, norm, rope, routing, sampling


@dataclass(frozen=True)
class Kernels:
    add_norm: Callable[..., torch.Tensor] = norm.add_norm
    rotate_and_store: Callable[..., torch.Tensor] = rope.rotate_and_store
    gated_silu: Callable[..., torch.Tensor] = activation.gated_silu
    route: Callable[..., routing.Routing] = routing.route
    sample: Callable[..., None] = sampling.sample
    round_inputs: Callable[..., torch.Tensor] = input_rounding.round_inputs


def gpu_kernels() -> Kernels:
    from nibbleflow.kernels import (
        activation_gpu,
        input_rounding_gpu,
        norm_gpu,
        rope_gpu,
        routing_gpu,
        sampling_gpu,
    )

    return Kernels(
        add_norm=norm_gpu.add_norm,
        rotate_and_store=rope_gpu.rotate_and_store,
        gated_silu=activation_gpu.gated_silu,
        route=routing_gpu.route,
        sample=sampling_gpu.sample,
        round_inputs=input_rounding_gpu.round_inputs,
    )
