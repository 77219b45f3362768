"""Reads a 16-bit checkpoint a layer at a time."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.checkpoint.parameters import EMBEDDING, Parameter
from nibbleflow.checkpoint.tensors import READERS, as_bytes, read_into, read_pieces
from nibbleflow.checkpoint.values import DTYPES, find_unusable
from nibbleflow.errors import CheckpointError, Fault

EMBEDDING_ROWS = 4096


def read_parameter(source: Checkpoint, parameter: Parameter, device: torch.device) -> torch.Tensor:
    """[experts or 1, rows, columns], or [1, rows] for a vector. Raises if a value is not finite."""
    places = {
        f"{module}.{parameter.suffix}": (expert, rows)
        for part, rows in parameter.part_rows()
        for expert, module in enumerate(parameter.modules_of(part))
    }
    dtype, *others = {DTYPES[source.tensors[name].dtype] for name in places}
    shape = (parameter.experts or 1, parameter.rows, *filter(None, [parameter.columns]))
    host = torch.empty(shape, dtype=torch.float32 if others else dtype, pin_memory=device.type == "cuda")
    if others:
        for name, place in places.items():
            host[place] = torch.cat([*read_pieces(source, name)]).view_as(host[place])
    else:
        stored = as_bytes(host.unsqueeze(2))  # a vector's elements stay rows
        targets = [(name, stored[place]) for name, place in places.items()]
        with ThreadPoolExecutor(READERS) as pool:
            list(pool.map(partial(read_into, source), (targets[first::READERS] for first in range(READERS))))
    values = host.to(device)
    flags, problem = find_unusable(parameter.suffix, values)
    if flags.any():
        names = [name for name, place in places.items() if not values[place].isfinite().all()]
        raise CheckpointError(source.folder, [Fault(name, problem) for name in names])
    return values


def embed(source: Checkpoint, sequences: Sequence[Sequence[int]]) -> torch.Tensor:
    model = source.description.architecture
    tokens = torch.tensor([token for sequence in sequences for token in sequence], dtype=torch.int64)
    out = torch.empty(len(tokens), model.hidden_size)
    for number, piece in enumerate(
        read_pieces(source, f"{EMBEDDING}.weight", EMBEDDING_ROWS * model.hidden_size)
    ):
        here = tokens // EMBEDDING_ROWS == number
        out[here] = piece.view(-1, model.hidden_size)[tokens[here] % EMBEDDING_ROWS].float()
    return out * model.embedding_gain
