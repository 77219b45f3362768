"""Presents experts that are stored as one stacked tensor as the separate tensors that quantizers write."""

import re

from nibbleflow.files.shards import StoredTensor

_STACKED = re.compile(
    r"(.*)\.(input_linear\.weight|output_linear\.weight|experts\.gate_up_proj|experts\.down_proj)"
)


def unstack(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Replace stacked experts by a tensor for each projection: a byte range, so nothing is copied."""
    unstacked: dict[str, StoredTensor] = {}
    for name, tensor in tensors.items():
        views = _views_of(name, tensor)
        # If both layouts are stored, the stacked tensor stays, and the inventory names it as unexpected.
        if views and tensors.keys().isdisjoint(views):
            unstacked |= views
        else:
            unstacked[name] = tensor
    return unstacked


def stacked_modules(name: str) -> tuple[str, ...] | None:
    """Name the modules of a stack of experts, with {} for the expert's number. Return None for no stack."""
    match = _STACKED.fullmatch(name)
    if not match:
        return None
    prefix, suffix = match.groups()
    is_gate_up = suffix.startswith(("input", "experts.gate"))
    parts = ("gate_proj", "up_proj") if is_gate_up else ("down_proj",)
    return tuple(f"{prefix}.experts.{{}}.{part}" for part in parts)


def _views_of(name: str, tensor: StoredTensor) -> dict[str, StoredTensor] | None:
    """Return the tensors that a stored one stands for, or None if it stands only for itself."""
    if len(tensor.shape) != 3 or not all(tensor.shape):
        return None
    parts = stacked_modules(name)
    if not parts or tensor.shape[1] % len(parts):
        return None
    return _split(tensor, parts)


def _split(tensor: StoredTensor, parts: tuple[str, ...]) -> dict[str, StoredTensor]:
    """Split a tensor [experts, rows, columns] into one for each expert and part."""
    num_experts, rows, columns = tensor.shape
    names = [part.replace("{}", str(expert)) + ".weight" for expert in range(num_experts) for part in parts]
    size = (tensor.end - tensor.start) // len(names)
    shape = (rows // len(parts), columns)
    starts = range(tensor.start, tensor.end, size)
    return {
        name: tensor._replace(shape=shape, start=start, end=start + size)
        for name, start in zip(names, starts, strict=True)
    }
