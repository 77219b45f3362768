"""Reads a 16-bit checkpoint a layer at a time."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from nibbleflow.checkpoint.description import describe
from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.checkpoint.stored import READER_THREADS, read_into
from nibbleflow.checkpoint.tensors import as_bytes, read_chunks, read_slice, read_tensor
from nibbleflow.checkpoint.verify import verify
from nibbleflow.errors import CheckpointError, Fault, NibbleflowError
from nibbleflow.formats.bits import NOT_FINITE
from nibbleflow.formats.values import DTYPES, find_unusable
from nibbleflow.models.parameters import Parameter

EMBEDDING_CHUNK_ROWS = 4096


def read_parameter(source: Checkpoint, parameter: Parameter, device: torch.device) -> torch.Tensor:
    """Read a parameter as [experts or 1, rows, columns], or as [1, rows] if it is a vector.

    Raise CheckpointError if a value is not finite.
    """
    index_of = {
        f"{module}.{parameter.suffix}": (expert, rows)
        for part, rows in parameter.part_rows()
        for expert, module in enumerate(parameter.modules_of(part))
    }
    dtypes = {DTYPES[source.tensors[name].dtype] for name in index_of}
    has_mixed_dtypes = len(dtypes) > 1
    dtype = torch.float32 if has_mixed_dtypes else dtypes.pop()
    shape = [parameter.experts or 1, parameter.rows]
    if parameter.columns:
        shape.append(parameter.columns)
    host = torch.empty(shape, dtype=dtype, pin_memory=device.type == "cuda")
    if has_mixed_dtypes or parameter.transposed:
        for name, index in index_of.items():
            tensor = read_tensor(source, name)
            host[index] = tensor.T if parameter.transposed else tensor
    else:
        host_bytes = as_bytes(host.unsqueeze(2))  # a vector's elements stay rows
        buffers = [(name, host_bytes[index]) for name, index in index_of.items()]
        buffers_by_thread = [buffers[thread::READER_THREADS] for thread in range(READER_THREADS)]
        with ThreadPoolExecutor(READER_THREADS) as pool:
            list(pool.map(partial(read_into, source), buffers_by_thread))
    values = host.to(device)
    is_unusable, problem = find_unusable(parameter.suffix, values)
    if is_unusable.any():
        names = [name for name, index in index_of.items() if not values[index].isfinite().all()]
        raise CheckpointError(source.folder, [Fault(name, problem) for name in names])
    return values


def read_checked_chunks(source: Checkpoint, name: str) -> Iterator[torch.Tensor]:
    """Yield a flattened tensor in chunks, raising CheckpointError if a value is not finite."""
    for chunk in read_chunks(source, name):
        is_unusable, problem = find_unusable(name.rpartition(".")[2], chunk[None])
        if is_unusable.any():
            raise CheckpointError(source.folder, [Fault(name, problem)])
        yield chunk


def embed(source: Checkpoint, sequences: Sequence[Sequence[int]], device: torch.device) -> torch.Tensor:
    """Return the first layer's input [tokens, hidden] in float32, for the concatenated sequences."""
    model = source.description.architecture
    token_ids = [token_id for sequence in sequences for token_id in sequence]
    hidden_states = _look_up(source, model.names.embedding, token_ids, device)
    hidden_states *= model.embedding_gain
    if model.names.positions:
        positions = [position for sequence in sequences for position in range(len(sequence))]
        hidden_states += _look_up(source, model.names.positions, positions, device)
    return hidden_states


def _look_up(source: Checkpoint, module: str, ids: list[int], device: torch.device) -> torch.Tensor:
    """Gather rows of an embedding table, reading only the chunks that hold one."""
    name = f"{module}.weight"
    hidden_size = source.description.architecture.hidden_size
    chunk_elements = EMBEDDING_CHUNK_ROWS * hidden_size
    rows = torch.tensor(ids, dtype=torch.int64, device=device)
    chunk_of_row = rows // EMBEDDING_CHUNK_ROWS
    embeddings = torch.empty(len(rows), hidden_size, device=device)
    for chunk_index in chunk_of_row.unique().tolist():
        chunk = read_slice(source, [name], chunk_index * chunk_elements, chunk_elements)
        in_chunk = chunk_of_row == chunk_index
        chunk_rows = rows[in_chunk] % EMBEDDING_CHUNK_ROWS
        embeddings[in_chunk] = chunk.to(device).view(-1, hidden_size)[chunk_rows].float()
    if not embeddings.isfinite().all():
        raise CheckpointError(source.folder, [Fault(name, NOT_FINITE)])
    return embeddings


def open_source(snapshot: Snapshot, check_values: bool = True) -> Checkpoint:
    """Verify and open the checkpoint to quantize, refusing one that is already quantized."""
    description = describe(snapshot.path)
    if description.quantization:
        raise NibbleflowError(
            f"{snapshot.model} is already quantized ({description.format}). Give its 16-bit source."
        )
    return verify(snapshot.path, check_values)
