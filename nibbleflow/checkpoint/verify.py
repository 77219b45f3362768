"""Checks a model folder in full: structure, values, tokenizer, and hashes where a manifest has them."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from nibbleflow.checkpoint.any_model import AnyCheckpoint, open_model
from nibbleflow.checkpoint.contents import TRAINING_STATE, list_folder, matching
from nibbleflow.checkpoint.doubts import checkpoint_warnings
from nibbleflow.checkpoint.folder import Checkpoint, WeightFiles
from nibbleflow.checkpoint.manifest import (
    Manifest,
    Provenance,
    build_manifest,
    manifest_faults,
    model_files,
    read_manifest,
)
from nibbleflow.checkpoint.stored import CHUNK_ELEMENTS, READER_THREADS, UNTIED_HEAD, read_bits
from nibbleflow.checkpoint.tokenizer import embedding_faults, read_tokenizer
from nibbleflow.errors import CheckpointError, Fault
from nibbleflow.files.hashing import FileRecord, hash_files
from nibbleflow.formats.bits import as_floats, unusable_bits

log = logging.getLogger(__name__)


def manifest_for(folder: Path) -> Manifest:
    """Verify a folder and build its manifest, hashing each file only once."""
    with ThreadPoolExecutor(1) as pool:
        hash_job = pool.submit(lambda: hash_files(folder, model_files(folder)))
        checkpoint = verify(folder, hashed=hash_job.result)
        existing = read_manifest(folder)
    for warning in checkpoint_warnings(checkpoint):
        log.warning("%s: %s", folder, warning)
    if left_out := matching(list_folder(folder), TRAINING_STATE):
        log.info("Training state and pickles are no part of the model: %s", ", ".join(left_out))
    provenance = existing.provenance if existing else Provenance()
    return build_manifest(checkpoint, provenance, hash_job.result())


def verify(
    folder: Path, check_values: bool = True, hashed: Callable[[], dict[str, FileRecord]] = dict
) -> AnyCheckpoint:
    """Open a checkpoint, raising CheckpointError with every fault that it has.

    `check_values` also reads every weight, to find NaN, infinity and bad scales. `hashed` returns the
    hashes that are already known.
    """
    faults: list[Fault] = []
    try:
        if folder.is_dir() and (manifest := read_manifest(folder)):
            known = hashed()
            unconfirmed = {
                name: record for name, record in manifest.files.items() if known.get(name) != record
            }
            faults += manifest_faults(folder, unconfirmed)
    except CheckpointError as error:
        faults += error.faults
    try:
        checkpoint = open_model(folder)
        faults += [*_value_faults(_with_towers(checkpoint), check_values), *_tokenizer_faults(checkpoint)]
    except CheckpointError as error:
        faults += error.faults
    if faults:
        raise CheckpointError(folder, dict.fromkeys(faults))
    return checkpoint


def unusable_values(checkpoint: WeightFiles, names: list[str]) -> list[Fault]:
    """List the named tensors that hold NaN, infinity or a bad scale.

    Small tensors are checked many at a time, and large ones in chunks.
    """
    groups = defaultdict(list)
    for name in names:
        stored = checkpoint.tensors[name]
        suffix = name.rpartition(".")[2]
        groups[suffix, stored.dtype, math.prod(stored.shape)].append(name)
    jobs = []
    for (suffix, _, num_elements), group in groups.items():
        batch_size = max(1, CHUNK_ELEMENTS // (num_elements or 1))
        for first_tensor in range(0, len(group), batch_size):
            batch = group[first_tensor : first_tensor + batch_size]
            jobs += [(suffix, batch, start) for start in range(0, num_elements, CHUNK_ELEMENTS)]

    def check(suffix: str, batch: list[str], start: int) -> dict[str, str]:
        bits = read_bits(checkpoint, batch, start, CHUNK_ELEMENTS)
        flags, problem = unusable_bits(suffix, checkpoint.tensors[batch[0]].dtype, bits)
        return {name: problem for name, flag in zip(batch, flags.tolist(), strict=True) if flag}

    problems: dict[str, str] = {}
    with ThreadPoolExecutor(READER_THREADS) as pool:
        for job_problems in pool.map(lambda job: check(*job), jobs):
            problems |= job_problems
    return [Fault(name, problems[name]) for name in names if name in problems]


def _with_towers(checkpoint: AnyCheckpoint) -> AnyCheckpoint:
    """Open a multimodal checkpoint again as a whole, since other engines need more than its text model."""
    if not (isinstance(checkpoint, Checkpoint) and checkpoint.description.architecture.has_towers):
        return checkpoint
    from nibbleflow.checkpoint.pretrained.folder import open_pretrained  # imports transformers

    return open_pretrained(checkpoint.folder)


def _value_faults(checkpoint: AnyCheckpoint, check_values: bool) -> Iterator[Fault]:
    """Yield the faults in the tensors' values. A tied head is compared even without `check_values`."""
    if check_values:
        yield from unusable_values(checkpoint, checkpoint.numeric_tensors())
    for head, embedding in checkpoint.tied_copies():
        if not _are_equal(checkpoint, head, embedding):
            yield Fault(head, UNTIED_HEAD)


def _are_equal(checkpoint: WeightFiles, name: str, other_name: str) -> bool:
    """Compare the values of two tensors of one shape, whose dtypes may differ."""

    def read_floats(tensor_name: str, start: int) -> NDArray[Any]:
        bits = read_bits(checkpoint, [tensor_name], start, CHUNK_ELEMENTS)
        return as_floats(bits, checkpoint.tensors[tensor_name].dtype)

    for start in range(0, math.prod(checkpoint.tensors[name].shape), CHUNK_ELEMENTS):
        if (read_floats(name, start) != read_floats(other_name, start)).any():
            return False
    return True


def _tokenizer_faults(checkpoint: AnyCheckpoint) -> Iterator[Fault]:
    try:
        tokenizer = read_tokenizer(checkpoint.folder)
    except CheckpointError as error:
        yield from error.faults
        return
    yield from embedding_faults(tokenizer, checkpoint.summary.vocab_size)
