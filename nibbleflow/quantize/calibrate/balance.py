"""How much of an input channel's size smoothing moves into the weights."""

import torch

STRENGTH = 0.25
MAX_FACTOR = 16
PROBE_OCTAVES = 6  # far beyond any real factor, so that a clamp or a curve on the way shows


def smoothing_factors(input_squares: torch.Tensor, weight_squares: torch.Tensor) -> torch.Tensor:
    """Return what each channel's inputs are divided by, and its weights multiplied by.

    The arguments [..., channels] are sums of squares. A channel that has none keeps its size.
    """
    is_used = (input_squares > 0) & (weight_squares > 0) & input_squares.isfinite()
    logs = (STRENGTH / 2 * (input_squares.log() - weight_squares.log())).where(is_used, 0)
    mean = logs.sum(dim=-1, keepdim=True) / is_used.sum(dim=-1, keepdim=True).clamp(min=1)
    return (logs - mean).where(is_used, 0).exp().clamp(1 / MAX_FACTOR, MAX_FACTOR)


def probe_factors(num_channels: int, device: torch.device) -> torch.Tensor:
    """Return uneven factors that test a fold. They are powers of two, so they add no rounding."""
    generator = torch.Generator().manual_seed(0)
    octaves = torch.randint(-PROBE_OCTAVES, PROBE_OCTAVES + 1, (num_channels,), generator=generator)
    return torch.exp2(octaves.float()).to(device)
