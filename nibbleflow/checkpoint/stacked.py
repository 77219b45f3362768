"""Presents experts that are stored as one stacked tensor as the separate tensors that quantizers write."""

import re

from nibbleflow.files.shards import StoredTensor

_STACKED = re.compile(
    r"(.*)\.(input_linear\.weight|output_linear\.weight|experts\.gate_up_proj|experts\.down_proj)"
)
_OTHER_ROUTER = re.compile(r"(.*\.router)\.weight")


def unstack(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Each expert's projection is a stretch of the stacked tensor's bytes, so nothing is copied."""
    found = {}
    for name, tensor in tensors.items():
        if match := _OTHER_ROUTER.fullmatch(name):
            views = {f"{match[1]}.layer.weight": tensor}
        elif len(tensor.shape) == 3 and all(tensor.shape) and (match := _STACKED.fullmatch(name)):
            parts = (
                ("gate_proj", "up_proj") if match[2].startswith(("input", "experts.gate")) else ("down_proj",)
            )
            views = _split(tensor, match[1], parts) if tensor.shape[1] % len(parts) == 0 else {name: tensor}
        else:
            found[name] = tensor
            continue
        # If both spellings are stored, the inventory names this one as left over.
        found |= views if tensors.keys().isdisjoint(views) else {name: tensor}
    return found


def _split(tensor: StoredTensor, root: str, parts: tuple[str, ...]) -> dict[str, StoredTensor]:
    experts, rows, columns = tensor.shape
    names = [f"{root}.experts.{expert}.{part}.weight" for expert in range(experts) for part in parts]
    size = (tensor.end - tensor.start) // len(names)
    shape = (rows // len(parts), columns)
    starts = range(tensor.start, tensor.end, size)
    return {
        name: tensor._replace(shape=shape, start=s, end=s + size)
        for name, s in zip(names, starts, strict=True)
    }
