"""Reads a 16-bit checkpoint a layer at a time."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from nibbleflow.checkpoint.description import describe
from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.checkpoint.stored import READERS, read_into
from nibbleflow.checkpoint.tensors import as_bytes, read_pieces, read_slice
from nibbleflow.checkpoint.verify import verify
from nibbleflow.errors import CheckpointError, Fault, NibbleflowError
from nibbleflow.formats.bits import NOT_FINITE
from nibbleflow.formats.values import DTYPES, find_unusable
from nibbleflow.models.parameters import Parameter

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
    if others or parameter.transposed:
        for name, place in places.items():
            whole = torch.cat([*read_pieces(source, name)]).view(source.tensors[name].shape)
            host[place] = whole.T if parameter.transposed else whole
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


def read_checked(source: Checkpoint, name: str) -> Iterator[torch.Tensor]:
    """The flattened tensor in pieces. Raises if a value is not finite."""
    for piece in read_pieces(source, name):
        flags, problem = find_unusable(name.rpartition(".")[2], piece[None])
        if flags.any():
            raise CheckpointError(source.folder, [Fault(name, problem)])
        yield piece


def embed(source: Checkpoint, sequences: Sequence[Sequence[int]], device: torch.device) -> torch.Tensor:
    model = source.description.architecture
    out = _look_up(source, model.names.embedding, [t for tokens in sequences for t in tokens], device)
    out *= model.embedding_gain
    if table := model.names.positions:
        out += _look_up(source, table, [i for tokens in sequences for i in range(len(tokens))], device)
    return out


def _look_up(source: Checkpoint, table: str, entries: list[int], device: torch.device) -> torch.Tensor:
    name = f"{table}.weight"
    width = source.description.architecture.hidden_size
    rows = torch.tensor(entries, dtype=torch.int64, device=device)
    out = torch.empty(len(rows), width, device=device)
    for number in (rows // EMBEDDING_ROWS).unique().tolist():
        piece = read_slice(source, [name], number * EMBEDDING_ROWS * width, EMBEDDING_ROWS * width)
        here = rows // EMBEDDING_ROWS == number
        out[here] = piece.to(device).view(-1, width)[rows[here] % EMBEDDING_ROWS].float()
    if not out.isfinite().all():
        raise CheckpointError(source.folder, [Fault(name, NOT_FINITE)])
    return out


def open_source(snapshot: Snapshot, check_values: bool = True) -> Checkpoint:
    if (description := describe(snapshot.path)).quantization:
        raise NibbleflowError(
            f"{snapshot.model} is already quantized ({description.format}). Give its 16-bit source."
        )
    return verify(snapshot.path, check_values)
