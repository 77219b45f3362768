"""Rounds weights to the nearest NVFP4 value. The recipe max, the engine and trainers all round here."""

from collections.abc import Callable, Sequence

import torch

from nibbleflow.formats.nvfp4 import PackedNvfp4
from nibbleflow.kernels.fp4 import packing
from nibbleflow.kernels.fp4.packing import E2M1_MAX, MAX_SCALE

MIN_AMAX = 2.0**-20  # in place of zero, from which no scale follows


def global_scale_for(amax: torch.Tensor, top_scale: float = MAX_SCALE) -> torch.Tensor:
    """Return the global scale under which the block that holds `amax` has the block scale `top_scale`."""
    # The divisor is a tensor, because CUDA divides by a number via its reciprocal, which rounds differently.
    return amax.where(amax > 0, MIN_AMAX) / torch.full_like(amax, E2M1_MAX * top_scale)


def amax_of(weight: torch.Tensor) -> torch.Tensor:
    """Return each matrix's largest magnitude in float32. It is not finite if any of its values is not."""
    return torch.linalg.vector_norm(weight, torch.inf, dim=(1, 2)).float()


def round_fused(
    parts: Sequence[torch.Tensor], amaxes: Sequence[torch.Tensor] | None = None
) -> list[PackedNvfp4]:
    """Round the parts [matrices, rows, columns] of fused matrices. Each matrix's parts share a global scale.

    A caller that already has `amax_of` each part can save a pass over the weights.
    """
    amax = torch.stack(list(amaxes or map(amax_of, parts))).amax(dim=0)
    global_scale = global_scale_for(amax)
    pack = pack_kernel(global_scale.device)
    return [PackedNvfp4(*pack(part, global_scale, None), global_scale) for part in parts]


def pack_kernel(device: torch.device) -> Callable[..., tuple[torch.Tensor, torch.Tensor]]:
    """Return the device's form of `packing.pack`."""
    if device.type != "cuda":
        return packing.pack
    from nibbleflow.kernels.fp4 import packing_gpu

    return packing_gpu.pack
