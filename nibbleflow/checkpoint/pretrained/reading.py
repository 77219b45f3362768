"""Reads stored tensors onto a device as they are, in pieces that several threads share."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from nibbleflow.checkpoint.folder import WeightFiles
from nibbleflow.checkpoint.stored import READER_THREADS, read_into
from nibbleflow.formats.values import DTYPES

ALIGNMENT = 256
PIECE_BYTES = 16 << 20  # pinning memory is slower than filling it, so a few small buffers are reused


def read_stored(
    checkpoint: WeightFiles, names: Iterable[str], device: torch.device
) -> dict[str, torch.Tensor]:
    """Return the tensors as views of one buffer."""
    spans = {}
    size = 0
    for name in names:
        stored = checkpoint.tensors[name]
        num_bytes = stored.end - stored.start
        spans[name] = slice(size, size + num_bytes)
        size += num_bytes + -num_bytes % ALIGNMENT
    buffer = torch.empty(size, dtype=torch.uint8, device=device)
    read = partial(_read_piece, checkpoint, spans)
    if device.type == "cuda":
        stream = torch.cuda.Stream(device)  # so that the copies run beside other threads' kernels
        stream.wait_stream(torch.cuda.current_stream(device))  # which may still use the buffer's memory
        read = partial(_upload_piece, checkpoint, spans, stream)
    with ThreadPoolExecutor(READER_THREADS) as pool:
        list(pool.map(read, range(0, size, PIECE_BYTES), buffer.split(PIECE_BYTES)))
    return {
        name: buffer[span].view(DTYPES[checkpoint.tensors[name].dtype]).view(checkpoint.tensors[name].shape)
        for name, span in spans.items()
    }


def _read_piece(checkpoint: WeightFiles, spans: Mapping[str, slice], start: int, piece: torch.Tensor) -> None:
    """Fill the piece of the buffer that begins at `start`, which may be inside a tensor."""
    out = piece.numpy()
    stop = start + len(out)
    first, *others = [
        (name, out[max(span.start - start, 0) : span.stop - start])
        for name, span in spans.items()
        if span.start < stop and span.stop > start
    ]
    read_into(checkpoint, [first], byte_offset=start - spans[first[0]].start)
    read_into(checkpoint, others)


def _upload_piece(
    checkpoint: WeightFiles,
    spans: Mapping[str, slice],
    stream: torch.cuda.Stream,
    start: int,
    piece: torch.Tensor,
) -> None:
    """Fill a piece on the GPU by way of pinned memory, and wait for the copy."""
    with torch.cuda.stream(stream):
        host = torch.empty(len(piece), dtype=torch.uint8, pin_memory=True)
        _read_piece(checkpoint, spans, start, host)
        piece.copy_(host)
