"""Refuses a shard that a writer has given its size, but not yet all of its bytes.

Bytes that were never written read as zeros. A sound checkpoint has zeros too, in biases, pruned experts and
padding, so each run of zeros is judged by where it lies. A shard without any costs a dozen small reads.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from nibbleflow.checkpoint.description import TOKENIZER
from nibbleflow.checkpoint.folder import WeightFiles
from nibbleflow.checkpoint.manifest import MANIFEST
from nibbleflow.checkpoint.tokenizer import load_tokenizer
from nibbleflow.errors import CheckpointError, Fault
from nibbleflow.files.shards import ITEM_BYTES, Shard, StoredTensor

NUM_PROBES = 8  # spread over each shard
PROBE_BYTES = 64
SCAN_BYTES = 1 << 20
MIN_CUT_BYTES = 1024  # fewer zeros in a row may be those of a sparse matrix
MAX_PADDING_FRACTION = 1 / 4  # of a matrix's rows
NORM = re.compile(r"(norm\w*|\bln_\w+)\.weight$")
VOCABULARY_MATRIX = re.compile(r"(embed_tokens|embeddings?|embed_in|embed_out|wte|lm_head)\.weight$")
OFTEN_ZERO = re.compile(r"bias|mask|zero|lora_B|router|\.gate\.|_gate\.")
# Pruned experts are zero, and so are the output projections of layers that were added as identities.
SOMETIMES_ZERO = re.compile(r"expert|_moe\.|\.(o_proj|out_proj|down_proj|c_proj)\.")
REMEDY = (
    "Finish writing it before you use it. If the zeros are meant, add a manifest "
    f"({MANIFEST}), as `nibbleflow push` and `pull` do."
)


class ZeroRun(NamedTuple):
    """A range of a shard's bytes that are all zero, between bytes that are not."""

    start: int
    end: int
    is_tail: bool  # it reaches the end of the file
    has_hole: bool  # the file system has no data for some of it


def require_filled(checkpoint: WeightFiles, probe_spacing: int | None = None) -> None:
    """Raise CheckpointError if a shard looks unfinished. Call this before the weights are read.

    It looks at each shard's holes, its end, and NUM_PROBES places or one every `probe_spacing` bytes.
    """
    faults: list[Fault] = []
    for shard in checkpoint.shards:
        data_start = 8 + len(shard.header)
        spacing = max(PROBE_BYTES, (shard.size - data_start) // NUM_PROBES)
        offsets = range(data_start, shard.size, min(spacing, probe_spacing or spacing))
        with (checkpoint.folder / shard.name).open("rb", buffering=0) as file:
            probes = [max(data_start, shard.size - PROBE_BYTES), *offsets]
            zeros = [offset for offset in probes if _is_zero(file, offset, PROBE_BYTES)]
            faults += _faults(checkpoint, shard, file, zeros)
    if faults:
        raise CheckpointError(checkpoint.folder, faults, REMEDY)


def require_meant(checkpoint: WeightFiles, zeros: dict[str, list[int]]) -> None:
    """Raise CheckpointError unless the zeros that were read at these offsets of these shards are meant."""
    faults: list[Fault] = []
    for shard in checkpoint.shards:
        if offsets := zeros.get(shard.name):
            with (checkpoint.folder / shard.name).open("rb", buffering=0) as file:
                if not all(_is_zero(file, offset, PROBE_BYTES) for offset in offsets):
                    raise checkpoint.changed_error(shard.name)
                faults += _faults(checkpoint, shard, file, offsets)
    if faults:
        raise CheckpointError(checkpoint.folder, faults, REMEDY)


def _faults(checkpoint: WeightFiles, shard: Shard, file: BinaryIO, zeros: list[int]) -> list[Fault]:
    """Judge the runs of zeros around these offsets and around the file's holes. Name the first bad one."""
    if os.fstat(file.fileno()).st_size != shard.size:
        raise checkpoint.changed_error(shard.name)
    tensors = None
    for run in _zero_runs(file, shard, zeros):
        if tensors is None:
            tensors = [item for item in checkpoint.tensors.items() if item[1].shard == shard.name]
        for name, tensor in tensors:
            if tensor.start < run.end and run.start < tensor.end and _is_missing(checkpoint, name, run):
                problem = f"not filled: {run.end - run.start:,} bytes from {run.start:,} are zero, in {name}"
                return [Fault(shard.name, problem)]
    return []


def _is_missing(checkpoint: WeightFiles, name: str, run: ZeroRun) -> bool:
    """Return whether a sound checkpoint would have had values where this tensor meets the run."""
    tensor = checkpoint.tensors[name]
    size = tensor.end - tensor.start
    num_zeros = min(run.end, tensor.end) - max(run.start, tensor.start)
    if NORM.search(name):
        return run.is_tail and num_zeros >= PROBE_BYTES and not _has_zero_norms(checkpoint, tensor, run)
    if len(tensor.shape) < 2 or OFTEN_ZERO.search(name):
        return False
    row_bytes = tensor.shape[-1] * ITEM_BYTES[tensor.dtype]
    # Padding and pruning zero whole rows, whereas a writer stops anywhere.
    if num_zeros >= MIN_CUT_BYTES + (0 if run.is_tail else 2 * row_bytes):
        before_first_row = (tensor.end - max(run.start, tensor.start)) % row_bytes
        after_last_row = (min(run.end, tensor.end) - tensor.start) % row_bytes
        if max(before_first_row, after_last_row) > PROBE_BYTES:
            return True
    if not (run.is_tail or run.has_hole):
        return False
    if SOMETIMES_ZERO.search(name) and not (run.is_tail and run.has_hole):
        return False
    if run.is_tail and VOCABULARY_MATRIX.search(name) and (checkpoint.folder / TOKENIZER).exists():
        num_tokens = load_tokenizer(checkpoint.folder).get_vocab_size(with_added_tokens=False)
        return num_zeros // row_bytes > max(0, tensor.shape[0] - num_tokens)
    return num_zeros > MAX_PADDING_FRACTION * size


def _has_zero_norms(checkpoint: WeightFiles, norm: StoredTensor, run: ZeroRun) -> bool:
    """Return whether a norm outside the run is zero too, as in families that add 1 to a norm's weight."""
    for name, tensor in checkpoint.tensors.items():
        is_outside = tensor.shard != norm.shard or tensor.end <= run.start
        if is_outside and tensor.shape == norm.shape and NORM.search(name):
            with (checkpoint.folder / tensor.shard).open("rb", buffering=0) as file:
                if _is_zero(file, tensor.start, tensor.end - tensor.start):
                    return True
    return False


def _zero_runs(file: BinaryIO, shard: Shard, zeros: Iterable[int]) -> Iterator[ZeroRun]:
    """Yield the runs that hold these offsets of zeros, or a hole, each once."""
    holes = _holes(file, shard.size)
    end = 0
    for offset in sorted({*zeros, *holes}):
        if offset >= end:
            start = _run_start(file, offset, 8 + len(shard.header))
            end = _run_end(file, offset, holes)
            yield ZeroRun(start, end, end >= shard.size, any(start <= hole < end for hole in holes))


def _holes(file: BinaryIO, size: int) -> dict[int, int]:
    """Return the end of each hole by its start. The search walks a whole file, so it needs a reason."""
    holes: dict[int, int] = {}
    if os.fstat(file.fileno()).st_blocks * 512 >= size:
        return holes
    position = 0
    with suppress(OSError):  # no data follows, or the file system cannot tell
        while (start := os.lseek(file.fileno(), position, os.SEEK_HOLE)) < size:
            holes[start] = size
            position = os.lseek(file.fileno(), start, os.SEEK_DATA)
            holes[start] = position
    return holes


def _run_start(file: BinaryIO, offset: int, data_start: int) -> int:
    while offset > data_start:
        chunk_start = max(data_start, offset - SCAN_BYTES)
        chunk = os.pread(file.fileno(), offset - chunk_start, chunk_start)
        if chunk != bytes(len(chunk)):
            return chunk_start + len(chunk.rstrip(b"\0"))
        offset = chunk_start
    return data_start


def _run_end(file: BinaryIO, offset: int, holes: dict[int, int]) -> int:
    offset = holes.get(offset, offset)
    while chunk := os.pread(file.fileno(), SCAN_BYTES, offset):
        if chunk != bytes(len(chunk)):
            return offset + len(chunk) - len(chunk.lstrip(b"\0"))
        offset += len(chunk)
    return offset


def _is_zero(file: BinaryIO, offset: int, length: int) -> bool:
    return not os.pread(file.fileno(), length, offset).strip(b"\0")
