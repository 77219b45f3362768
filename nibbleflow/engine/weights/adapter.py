"""Merges a LoRA adapter into its base's 16-bit tensors, on the device, as they pass to the image writer."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import torch

from nibbleflow.checkpoint.adapter.config import ADAPTER_WEIGHTS, read_adapter_config
from nibbleflow.checkpoint.adapter.plan import plan_merge
from nibbleflow.checkpoint.adapter.update import Update
from nibbleflow.checkpoint.contents import ADAPTER_CONFIG, list_folder
from nibbleflow.checkpoint.description import read_config
from nibbleflow.checkpoint.manifest import content_version
from nibbleflow.engine.weights.index import Place, PlacementError, TensorIndex
from nibbleflow.engine.weights.parts import Part, list_experts
from nibbleflow.errors import UnsupportedError
from nibbleflow.files.hashing import hash_files, weight_version
from nibbleflow.models.parameters import Parameter


class AdapterMerge:
    """An adapter's updates, by the parameter that each changes."""

    def __init__(self, adapter: Path, base: Path, index: TensorIndex) -> None:
        config = read_adapter_config(adapter, list_folder(adapter), str(adapter))
        files = hash_files(adapter, [ADAPTER_CONFIG, ADAPTER_WEIGHTS])
        self.version = content_version(files)
        self.weight_hash = weight_version({ADAPTER_WEIGHTS: files[ADAPTER_WEIGHTS].xxh3})
        self._index = index
        self._updates: dict[str, list[tuple[Place, Update]]] = defaultdict(list)
        for name, update in plan_merge(adapter, config, read_config(base)).updates.items():
            try:
                places = index.places_of(name)
            except PlacementError as error:
                raise UnsupportedError(f"The adapter changes {name}, which is {error}.") from None
            if places and not places[0].is_tied_head:  # a tied head's update equals the embedding's
                self._updates[places[0].parameter.name].append((places[0], update))

    def apply(self, parameter: Parameter, parts: list[Part]) -> None:
        """Change the parts' values in place."""
        whole_rows = [rows for _, rows in self._index.unsharded(parameter).part_rows()]
        for place, host_update in self._updates.get(parameter.name, ()):
            update = _moved(host_update, parts[0].stacks[0].values.device)
            for part in parts:
                if place.part_index not in (None, part.part_index):
                    continue
                values = part.stacks[0].values
                for position, expert in enumerate(list_experts(part.experts, parameter.experts)):
                    if place.expert is None:
                        of_part = _of_rows(update.of_expert(expert), whole_rows[part.part_index])
                        values[position] = of_part.apply(values[position])
                    elif place.expert == expert:
                        values[position] = update.apply(values[position])


def _moved(update: Update, device: torch.device) -> Update:
    def move(tensor: torch.Tensor | None) -> torch.Tensor | None:
        return None if tensor is None else tensor.to(device)

    term = update.low_rank
    if term:
        term = replace(term, a=term.a.to(device), b=term.b.to(device), magnitude=move(term.magnitude))
    return Update(move(update.replacement), term, move(update.offset))


def _of_rows(update: Update, rows: slice) -> Update:
    """Narrow one expert's update to a part, such as the gate half of its gate and up."""
    replacement = None if update.replacement is None else update.replacement[rows]
    term = update.low_rank
    return Update(replacement, replace(term, b=term.b[rows]) if term else None)
