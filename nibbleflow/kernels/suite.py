"""The set of kernels for each device. With `deterministic`, a row's results do not depend on its batch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from nibbleflow.kernels import activation, delta_net, gating, latent, norm, rope, routing, sampling
from nibbleflow.kernels.fp4 import input_rounding
from nibbleflow.kernels.gemm import linear
from nibbleflow.kernels.portability import uses_portable_kernels


@dataclass(frozen=True)
class Kernels:
    """The operations that differ between devices. The defaults are the torch implementations."""

    add_norm: Callable[..., torch.Tensor] = norm.add_norm
    rope_and_store_kv: Callable[..., torch.Tensor] = rope.rope_and_store_kv
    rope_and_store_latent: Callable[..., None] = latent.rope_and_store_latent
    per_head_gemm: Callable[..., None] = latent.per_head_gemm
    causal_conv: Callable[..., torch.Tensor] = delta_net.causal_conv
    gated_delta_rule: Callable[..., torch.Tensor] = delta_net.gated_delta_rule
    apply_gate: Callable[..., torch.Tensor] = gating.apply_gate
    act_and_mul: Callable[..., torch.Tensor] = activation.act_and_mul
    soft_cap: Callable[..., None] = activation.soft_cap
    route: Callable[..., routing.Routing] = routing.route
    route_in_groups: Callable[..., routing.Routing] = routing.route_in_groups
    compute_logits: Callable[..., torch.Tensor] = linear.compute_logits
    log_normalizers: Callable[..., torch.Tensor] = sampling.log_normalizers
    sample: Callable[..., None] = sampling.sample
    round_inputs: Callable[..., torch.Tensor] = input_rounding.round_inputs


def cpu_kernels(deterministic: bool) -> Kernels:
    """Return the kernels for a CPU."""
    if not deterministic:
        return Kernels()
    return Kernels(
        per_head_gemm=latent.deterministic_per_head_gemm,
        gated_delta_rule=partial(delta_net.gated_delta_rule, tokenwise=True),
        act_and_mul=partial(activation.act_and_mul, silu=activation.deterministic_silu),
        compute_logits=linear.deterministic_linear,
        log_normalizers=sampling.deterministic_log_normalizers,
    )


def gpu_kernels(deterministic: bool = False) -> Kernels:
    """Import and return the kernels for a GPU."""
    from nibbleflow.kernels import (
        activation_gpu,
        delta_net_gpu,
        gating_gpu,
        latent_gpu,
        norm_gpu,
        rope_gpu,
        routing_gpu,
        sampling_gpu,
    )
    from nibbleflow.kernels.fp4 import input_rounding_gpu
    from nibbleflow.kernels.gemm import router_gpu

    always_group = uses_portable_kernels()
    return Kernels(
        add_norm=norm_gpu.add_norm,
        rope_and_store_kv=rope_gpu.rope_and_store_kv,
        rope_and_store_latent=latent_gpu.rope_and_store_latent,
        per_head_gemm=latent_gpu.per_head_gemm,
        causal_conv=delta_net_gpu.causal_conv,
        gated_delta_rule=delta_net_gpu.gated_delta_rule,
        apply_gate=gating_gpu.apply_gate,
        act_and_mul=activation_gpu.act_and_mul,
        soft_cap=activation_gpu.soft_cap,
        route=partial(routing_gpu.route, always_group=always_group),
        route_in_groups=partial(routing_gpu.route_in_groups, always_group=always_group),
        compute_logits=router_gpu.deterministic_logits if deterministic else router_gpu.compute_logits,
        log_normalizers=sampling_gpu.log_normalizers,
        sample=sampling_gpu.sample,
        round_inputs=input_rounding_gpu.round_inputs,
    )
