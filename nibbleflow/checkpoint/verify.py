"""The full check of a model folder: structure, values, tokenizer, and hashes where a manifest has them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nibbleflow.checkpoint.description import TOKENIZER
from nibbleflow.checkpoint.folder import Checkpoint, WeightFiles, open_checkpoint
from nibbleflow.checkpoint.inventory import expected_tensors
from nibbleflow.checkpoint.manifest import (
    Manifest,
    Provenance,
    build_manifest,
    manifest_faults,
    model_files,
    read_manifest,
)
from nibbleflow.checkpoint.stored import CHUNK_ELEMENTS, READER_THREADS, UNTIED_HEAD, read_bits
from nibbleflow.checkpoint.tokenizer import load_tokenizer
from nibbleflow.errors import CheckpointError, Fault
from nibbleflow.files.hashing import FileRecord, hash_files
from nibbleflow.formats.bits import as_floats, unusable_bits
from nibbleflow.models.parameters import HEAD


def manifest_for(folder: Path) -> Manifest:
    """Of a folder that passes `verify`, with each file hashed once."""
    with ThreadPoolExecutor(1) as pool:
        hashing = pool.submit(lambda: hash_files(folder, model_files(folder)))
        checkpoint = verify(folder, hashed=hashing.result)
        known = read_manifest(folder)
    return build_manifest(checkpoint, known.provenance if known else Provenance(), hashing.result())


def verify(
    folder: Path, check_values: bool = True, hashed: Callable[[], dict[str, FileRecord]] = dict
) -> Checkpoint:
    """Raises CheckpointError with every fault found. `check_values` is about NaN and the like."""
    faults: list[Fault] = []
    try:
        if folder.is_dir() and (manifest := read_manifest(folder)):
            known = hashed()
            faults += manifest_faults(folder, {n: r for n, r in manifest.files.items() if known.get(n) != r})
    except CheckpointError as error:
        faults += error.faults
    try:
        checkpoint = open_checkpoint(folder)
        faults += [*_value_faults(checkpoint, check_values), *_tokenizer_faults(checkpoint)]
    except CheckpointError as error:
        faults += error.faults
    if faults:
        raise CheckpointError(folder, dict.fromkeys(faults))
    return checkpoint


def unusable_values(checkpoint: WeightFiles, names: list[str]) -> list[Fault]:
    """Small tensors are checked many at a time, and large ones in pieces."""
    alike = defaultdict(list)
    jobs = []
    for name in names:
        stored = checkpoint.tensors[name]
        alike[name.rpartition(".")[2], stored.dtype, math.prod(stored.shape)].append(name)
    for (suffix, _, size), group in alike.items():
        step = max(1, CHUNK_ELEMENTS // (size or 1))
        for start in range(0, len(group), step):
            jobs += [(suffix, group[start : start + step], first) for first in range(0, size, CHUNK_ELEMENTS)]

    def check(suffix: str, some: list[str], first: int) -> dict[str, str]:
        bits = read_bits(checkpoint, some, first, CHUNK_ELEMENTS)
        flags, problem = unusable_bits(suffix, checkpoint.tensors[some[0]].dtype, bits)
        return {name: problem for name, flag in zip(some, flags.tolist(), strict=True) if flag}

    with ThreadPoolExecutor(READER_THREADS) as pool:
        problems = dict(item for found in pool.map(lambda job: check(*job), jobs) for item in found.items())
    return [Fault(name, problems[name]) for name in names if name in problems]


def _value_faults(checkpoint: Checkpoint, check_values: bool) -> Iterator[Fault]:
    names = [
        name
        for name, _ in expected_tensors(checkpoint.description)
        if check_values
        and checkpoint.tensors[name].dtype not in ("U8", "I32")  # every 4-bit code is a number
    ]
    yield from unusable_values(checkpoint, names)
    head = f"{HEAD}.weight"
    model = checkpoint.description.architecture
    if model.tied_head and head in checkpoint.tensors:
        for first in range(0, math.prod(checkpoint.tensors[head].shape), CHUNK_ELEMENTS):
            ours, theirs = (
                as_floats(
                    read_bits(checkpoint, [name], first, CHUNK_ELEMENTS), checkpoint.tensors[name].dtype
                )
                for name in (head, f"{model.names.embedding}.weight")
            )
            if (ours != theirs).any():
                yield Fault(head, UNTIED_HEAD)
                return


def _tokenizer_faults(checkpoint: Checkpoint) -> Iterator[Fault]:
    try:
        tokenizer = load_tokenizer(checkpoint.folder)
    except CheckpointError as error:
        yield from error.faults
        return
    size = checkpoint.description.architecture.vocab_size
    if (last := max(tokenizer.get_vocab().values(), default=0)) >= size:
        yield Fault(TOKENIZER, f"has token id {last}, but the model has {size} embeddings")
