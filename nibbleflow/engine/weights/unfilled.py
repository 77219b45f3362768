"""Refuses a shard that a writer has given its size, but not yet all of its bytes.

Bytes that were never written read as zeros. A sound checkpoint has zeros too, in biases, pruned experts and
padding, so each run of zeros is judged by where it lies.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from nibbleflow.checkpoint.folder import WeightFiles
from nibbleflow.checkpoint.manifest import MANIFEST
from nibbleflow.checkpoint.tokenizer import load_tokenizer
from nibbleflow.errors import CheckpointError, Fault
from nibbleflow.files.hashing import HASH_BLOCK
from nibbleflow.files.shards import ITEM_BYTES, Shard, StoredTensor

MIN_PROBES = 8  # in each shard
PROBE_BYTES = 64
SCAN_BYTES = 1 << 20
MIN_CUT_BYTES = 1024  # fewer zeros in a row may be those of a sparse matrix
MAX_PADDING_FRACTION = 1 / 4  # of a matrix, or of a shard
NORM = re.compile(r"(norm\w*|\bln_\w+)\.weight$")
VOCABULARY_MATRIX = re.compile(r"(embed_tokens|embeddings?|embed_in|embed_out|wte|lm_head)\.weight$")
OFTEN_ZERO = re.compile(r"bias|mask|zero|lora_B|router|\.gate\.|_gate\.")
# Pruned experts are zero, and so are the output projections of layers that were added as identities.
SOMETIMES_ZERO = re.compile(r"expert|_moe\.|\.(o_proj|out_proj|down_proj|c_proj)\.")
REMEDY = (
    "Finish writing it before you use it. If the zeros are meant, add a manifest "
    f"({MANIFEST}), as `nibbleflow push` and `pull` do."
)
Descriptors = Mapping[str, int]  # of the open shards, by name


class ZeroRun(NamedTuple):
    """A range of a shard's bytes that are all zero, between bytes that are not."""

    start: int
    end: int
    is_tail: bool  # it reaches the end of the file
    has_hole: bool  # the file system has no data for some of it


def require_filled(checkpoint: WeightFiles, fds: Descriptors, probe_large_shards: bool = True) -> None:
    """Raise CheckpointError if a shard looks unfinished. Call this before the weights are read.

    It looks at each shard's holes and its end, and probes each hash block. A loader that hands its blocks of
    zeros to `require_meant` needs probes only in small shards, and saves a read for each block.
    """
    zeros = {}
    for shard in checkpoint.shards:
        data_start = 8 + len(shard.header)
        spacing = max(PROBE_BYTES, (shard.size - data_start) // MIN_PROBES)
        probes = [max(data_start, shard.size - PROBE_BYTES)]
        if spacing < HASH_BLOCK or probe_large_shards:
            probes += range(data_start, shard.size, min(spacing, HASH_BLOCK))
        zeros[shard.name] = [offset for offset in probes if _is_zero(fds[shard.name], offset)]
    _require_sound_runs(checkpoint, fds, zeros)


def require_meant(checkpoint: WeightFiles, fds: Descriptors, zeros: Mapping[str, list[int]]) -> None:
    """Raise CheckpointError unless the zeros that were read at these offsets of these shards are meant."""
    for name, offsets in zeros.items():
        if not all(_is_zero(fds[name], offset) for offset in offsets):
            raise checkpoint.changed_error(name)
    _require_sound_runs(checkpoint, fds, zeros)


def _require_sound_runs(checkpoint: WeightFiles, fds: Descriptors, zeros: Mapping[str, list[int]]) -> None:
    faults = [
        fault
        for shard in checkpoint.shards
        if shard.name in zeros and (fault := _first_fault(checkpoint, fds, shard, zeros[shard.name]))
    ]
    if faults:
        raise CheckpointError(checkpoint.folder, faults, REMEDY)


def _first_fault(checkpoint: WeightFiles, fds: Descriptors, shard: Shard, zeros: list[int]) -> Fault | None:
    """Judge the runs of zeros around these offsets and around the file's holes. Name the first bad one."""
    fd = fds[shard.name]
    stat = os.fstat(fd)
    if stat.st_size != shard.size:
        raise checkpoint.changed_error(shard.name)
    # The search for holes walks a whole file, so it needs a reason.
    holes = _holes(fd, shard.size) if stat.st_blocks * 512 < shard.size else {}
    if not (zeros or holes):
        return None
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if tensor.shard == shard.name}
    for run in _zero_runs(fd, shard, zeros, holes):
        for name, tensor in tensors.items():
            if tensor.start < run.end and run.start < tensor.end and _is_missing(checkpoint, fds, name, run):
                problem = f"not filled: {run.end - run.start:,} bytes from {run.start:,} are zero, in {name}"
                return Fault(shard.name, problem)
    return None


def _is_missing(checkpoint: WeightFiles, fds: Descriptors, name: str, run: ZeroRun) -> bool:
    """Return whether a sound checkpoint would have had values where this tensor meets the run."""
    tensor = checkpoint.tensors[name]
    first_zero = max(run.start, tensor.start) - tensor.start
    num_zeros = min(run.end, tensor.end) - tensor.start - first_zero
    if NORM.search(name):
        return run.is_tail and num_zeros >= PROBE_BYTES and not _has_zero_norms(checkpoint, fds, tensor, run)
    if len(tensor.shape) < 2 or OFTEN_ZERO.search(name):
        return False
    row_bytes = tensor.shape[-1] * ITEM_BYTES[tensor.dtype]
    # Padding and pruning zero whole rows, whereas a writer stops anywhere.
    if num_zeros >= MIN_CUT_BYTES + (0 if run.is_tail else 2 * row_bytes):
        in_partial_row = max(-first_zero % row_bytes, (first_zero + num_zeros) % row_bytes)
        if in_partial_row > min(PROBE_BYTES, row_bytes // 8):  # a few values beside them may be zero too
            return True
    if not (run.is_tail or run.has_hole):
        return False
    is_small_part_of_shard = run.end - run.start <= MAX_PADDING_FRACTION * run.end
    if SOMETIMES_ZERO.search(name) and is_small_part_of_shard and not run.has_hole:
        return False
    if VOCABULARY_MATRIX.search(name) and num_zeros >= row_bytes:
        with suppress(CheckpointError):  # a partial update has no tokenizer
            num_tokens = load_tokenizer(checkpoint.folder).get_vocab_size(with_added_tokens=False)
            is_padding = first_zero > (num_tokens - 1) * row_bytes
            if is_padding or run.is_tail:
                return not is_padding
    return num_zeros > MAX_PADDING_FRACTION * (tensor.end - tensor.start)


def _has_zero_norms(checkpoint: WeightFiles, fds: Descriptors, norm: StoredTensor, run: ZeroRun) -> bool:
    """Return whether a norm outside the run is zero too, as in families that add 1 to a norm's weight."""
    return any(
        _is_zero(fds[tensor.shard], tensor.start, tensor.end - tensor.start)
        for name, tensor in checkpoint.tensors.items()
        if tensor.shape == norm.shape
        and NORM.search(name)
        and (tensor.shard != norm.shard or tensor.end <= run.start)
    )


def _zero_runs(fd: int, shard: Shard, zeros: Iterable[int], holes: dict[int, int]) -> Iterator[ZeroRun]:
    """Yield the runs that hold these offsets of zeros, or a hole, each once."""
    end = 0
    for offset in sorted({*zeros, *holes}):
        if offset >= end:
            start = _run_start(fd, offset, 8 + len(shard.header))
            end = _run_end(fd, holes.get(offset, offset))
            yield ZeroRun(start, end, end >= shard.size, any(start <= hole < end for hole in holes))


def _holes(fd: int, size: int) -> dict[int, int]:
    """Return the end of each hole by its start."""
    holes: dict[int, int] = {}
    position = 0
    with suppress(OSError):  # no data follows, or the file system cannot tell
        while (start := os.lseek(fd, position, os.SEEK_HOLE)) < size:
            holes[start] = size
            position = os.lseek(fd, start, os.SEEK_DATA)
            holes[start] = position
    return holes


def _run_start(fd: int, offset: int, data_start: int) -> int:
    while offset > data_start:
        chunk_start = max(data_start, offset - SCAN_BYTES)
        chunk = os.pread(fd, offset - chunk_start, chunk_start)
        if chunk != bytes(len(chunk)):
            return chunk_start + len(chunk.rstrip(b"\0"))
        offset = chunk_start
    return data_start


def _run_end(fd: int, offset: int) -> int:
    while chunk := os.pread(fd, SCAN_BYTES, offset):
        if chunk != bytes(len(chunk)):
            return offset + len(chunk) - len(chunk.lstrip(b"\0"))
        offset += len(chunk)
    return offset


def _is_zero(fd: int, offset: int, length: int = PROBE_BYTES) -> bool:
    return not os.pread(fd, length, offset).strip(b"\0")
