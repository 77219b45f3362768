"""Computes RoPE's cosines and sines, with linear, Llama 3, YaRN or proportional scaling."""

import math

import torch

from nibbleflow.models.architecture import Architecture, Mixer
from nibbleflow.models.parts.attention import GQA
from nibbleflow.models.parts.mla import MLA
from nibbleflow.models.parts.rope import PROPORTIONAL, Rope


def cos_sin_caches(
    model: Architecture, num_positions: int, device: torch.device
) -> dict[Mixer, torch.Tensor]:
    """Return the table of each kind of attention that the model has."""
    mixers = set(model.attention_layers.values())
    return {mixer: cos_sin_cache(mixer, model.context_length, num_positions).to(device) for mixer in mixers}


def cos_sin_cache(attention: GQA | MLA, context_length: int, num_positions: int) -> torch.Tensor:
    """Return [num_positions, rotary_dim]: cosines, then sines. A layer without RoPE gets angles of zero."""
    rope = attention.rope
    rotary_dim = attention.rotary_dim
    if rope is None:
        return torch.tensor([1.0, 0.0]).repeat_interleave(rotary_dim // 2).repeat(num_positions, 1)
    inv_freq = 1.0 / rope.rope_theta ** (torch.arange(0, rotary_dim, 2) / rotary_dim)
    original_context = rope.original_max_position_embeddings or context_length
    # For each frequency: 1 leaves it as it is, and 0 divides it by `rope.factor`, as linear scaling does.
    extrapolation = torch.zeros_like(inv_freq)
    mscale = 1.0
    if rope.rope_type == "default":
        extrapolation += 1
    elif rope.rope_type == PROPORTIONAL:
        inv_freq[int(rope.partial_rotary_factor * rotary_dim // 2) :] = 0
    elif rope.rope_type == "llama3":
        num_rotations = original_context * inv_freq / (2 * math.pi)
        ramp = (num_rotations - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
        extrapolation = ramp.clamp(0, 1)
    elif rope.rope_type == "yarn":
        extrapolation = _yarn_extrapolation(rope, rotary_dim, original_context)
        mscale = _yarn_mscale(rope)
    scaled_inv_freq = torch.lerp(inv_freq / rope.factor, inv_freq, extrapolation)
    angles = torch.arange(num_positions)[:, None] * scaled_inv_freq
    return torch.cat([angles.cos(), angles.sin()], dim=1) * mscale


def _yarn_extrapolation(rope: Rope, rotary_dim: int, original_context: int) -> torch.Tensor:
    """Return YaRN's ramp over the frequencies, from 1 for the highest to 0 for the lowest."""

    def correction_dim(num_rotations: float) -> float:
        log_ratio = math.log(original_context / (num_rotations * 2 * math.pi))
        return rotary_dim * log_ratio / (2 * math.log(rope.rope_theta))

    low = correction_dim(rope.beta_fast)
    high = correction_dim(rope.beta_slow)
    if rope.truncate:
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, rotary_dim - 1)
    ramp_width = high - low or 0.001
    return 1 - ((torch.arange(rotary_dim // 2) - low) / ramp_width).clamp(0, 1)


def _yarn_mscale(rope: Rope) -> float:
    """Return the factor by which YaRN scales the cosines and sines."""
    if rope.attention_factor:
        return rope.attention_factor
    if rope.mscale and rope.mscale_all_dim:
        return rope.magnitude(rope.mscale) / rope.magnitude(rope.mscale_all_dim)
    return rope.magnitude(1)
