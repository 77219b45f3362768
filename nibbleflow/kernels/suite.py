"""The operations that a device runs. With `fixed_order`, a row's results do not depend on its batch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from nibbleflow.kernels import activation, norm, rope, routing, sampling
from nibbleflow.kernels.fp4 import input_rounding
from nibbleflow.kernels.gemm import linear


@dataclass(frozen=True)
class Kernels:
    add_norm: Callable[..., torch.Tensor] = norm.add_norm
    rotate_and_store: Callable[..., torch.Tensor] = rope.rotate_and_store
    gated_silu: Callable[..., torch.Tensor] = activation.gated_silu
    route: Callable[..., routing.Routing] = routing.route
    scores: Callable[..., torch.Tensor] = linear.scores
    log_softmax: Callable[..., torch.Tensor] = sampling.log_softmax
    sample: Callable[..., None] = sampling.sample
    round_inputs: Callable[..., torch.Tensor] = input_rounding.round_inputs


def cpu_kernels(fixed_order: bool) -> Kernels:
    if not fixed_order:
        return Kernels()
    return Kernels(
        gated_silu=partial(activation.gated_silu, silu=activation.uniform_silu),
        scores=linear.linear_in_tiles,
        log_softmax=sampling.exact_log_softmax,
    )


def gpu_kernels(fixed_order: bool = False) -> Kernels:
    from nibbleflow.kernels import activation_gpu, norm_gpu, rope_gpu, routing_gpu, sampling_gpu
    from nibbleflow.kernels.fp4 import input_rounding_gpu
    from nibbleflow.kernels.gemm import linear_gpu

    return Kernels(
        add_norm=norm_gpu.add_norm,
        rotate_and_store=rope_gpu.rotate_and_store,
        gated_silu=activation_gpu.gated_silu,
        route=partial(routing_gpu.route, always_group=fixed_order),
        scores=linear_gpu.scores if fixed_order else linear.scores,
        log_softmax=sampling.exact_log_softmax if fixed_order else sampling.log_softmax,
        sample=sampling_gpu.sample,
        round_inputs=input_rounding_gpu.round_inputs,
    )
