"""Cuts a rank's shard out of a whole tensor."""

import torch

from nibbleflow.models.sharding import Slices


def take_slices(tensor: torch.Tensor, dim: int, slices: Slices, pack_factor: int = 1) -> torch.Tensor:
    """Concatenate slices of a tensor along `dim`, each padded with zeros to its size.

    `pack_factor` is how many rows or columns one element along `dim` stands for.
    """
    if not slices:
        return tensor
    shape = list(tensor.shape)
    shape[dim] = sum(span.size for span in slices) // pack_factor
    out = tensor.new_zeros(shape)
    offset = 0
    for start, stop, size in slices:
        length = (stop - start) // pack_factor
        out.narrow(dim, offset, length).copy_(tensor.narrow(dim, start // pack_factor, length))
        offset += size // pack_factor
    return out
