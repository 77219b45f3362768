"""The table of RoPE's cosines and sines."""

import math

import torch

from nibbleflow.models.architecture import Architecture, Rope


def cos_sin_cache(model: Architecture, positions: int) -> torch.Tensor:
    """[positions, head_dim]: cosines, then sines. A model without RoPE turns by nothing."""
    if (rope := model.rope) is None:
        return torch.tensor([1.0, 0.0]).repeat_interleave(model.head_dim // 2).repeat(positions, 1)
    frequencies = 1.0 / rope.rope_theta ** (torch.arange(0, model.head_dim, 2) / model.head_dim)
    trained = rope.original_max_position_embeddings or model.context_length
    kept, amplitude = torch.zeros_like(frequencies), 1.0  # kept: how much of a frequency stays unscaled
    if rope.rope_type == "default":
        kept += 1
    elif rope.rope_type == "llama3":
        turns = trained * frequencies / (2 * math.pi)
        kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
    elif rope.rope_type == "yarn":
        kept = _yarn_ramp(rope, model.head_dim, trained)
        amplitude = _yarn_amplitude(rope)
    angles = torch.arange(positions)[:, None] * torch.lerp(frequencies / rope.factor, frequencies, kept)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * amplitude


def _yarn_ramp(rope: Rope, head_dim: int, trained: int) -> torch.Tensor:
    def dimension(turns: float) -> float:
        return head_dim * math.log(trained / (turns * 2 * math.pi)) / (2 * math.log(rope.rope_theta))

    low = dimension(rope.beta_fast)
    high = dimension(rope.beta_slow)
    if rope.truncate:
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, head_dim - 1)
    return 1 - ((torch.arange(head_dim // 2) - low) / (high - low or 0.001)).clamp(0, 1)


def _yarn_amplitude(rope: Rope) -> float:
    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(rope.factor, 1))

    if rope.attention_factor:
        return rope.attention_factor
    return (
        growth(rope.mscale) / growth(rope.mscale_all_dim)
        if rope.mscale and rope.mscale_all_dim
        else growth(1)
    )
