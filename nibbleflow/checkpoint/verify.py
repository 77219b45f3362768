"""The full check of a model folder: structure, values, tokenizer, and hashes where a manifest has them."""

from collections.abc import Iterator
from pathlib import Path

from nibbleflow.checkpoint.description import TOKENIZER
from nibbleflow.checkpoint.folder import Checkpoint, open_checkpoint
from nibbleflow.checkpoint.inventory import needed_tensors
from nibbleflow.checkpoint.manifest import manifest_faults, read_manifest
from nibbleflow.checkpoint.parameters import EMBEDDING, HEAD
from nibbleflow.checkpoint.tensors import read_pieces
from nibbleflow.checkpoint.tokenizer import load_tokenizer
from nibbleflow.checkpoint.values import UNTIED_HEAD, find_unusable
from nibbleflow.errors import CheckpointError, Fault


def verify(folder: Path, check_layers: bool = True) -> Checkpoint:
    """Raises CheckpointError with every fault found. `check_layers` is about the layers' values."""
    faults: list[Fault] = []
    try:
        if folder.is_dir() and (manifest := read_manifest(folder)):
            faults += manifest_faults(folder, manifest.files)
    except CheckpointError as error:
        faults += error.faults
    try:
        checkpoint = open_checkpoint(folder)
        faults += [*_value_faults(checkpoint, check_layers), *_tokenizer_faults(checkpoint)]
    except CheckpointError as error:
        faults += error.faults
    if faults:
        raise CheckpointError(folder, dict.fromkeys(faults))
    return checkpoint


def _value_faults(checkpoint: Checkpoint, check_layers: bool) -> Iterator[Fault]:
    for name, _ in needed_tensors(checkpoint.description):
        is_codes = checkpoint.tensors[name].dtype == "U8"  # every 4-bit code is a number
        if not is_codes and (check_layers or not name.startswith("model.layers.")):
            verdicts = (
                find_unusable(name.rpartition(".")[2], p[None]) for p in read_pieces(checkpoint, name)
            )
            if problem := next((problem for flag, problem in verdicts if flag), None):
                yield Fault(name, problem)
    head, tied = f"{HEAD}.weight", checkpoint.description.architecture.tied_head
    if tied and head in checkpoint.tensors:
        pairs = zip(
            read_pieces(checkpoint, head), read_pieces(checkpoint, f"{EMBEDDING}.weight"), strict=True
        )
        if not all((ours == theirs).all() for ours, theirs in pairs):
            yield Fault(head, UNTIED_HEAD)


def _tokenizer_faults(checkpoint: Checkpoint) -> Iterator[Fault]:
    try:
        tokenizer = load_tokenizer(checkpoint.folder)
    except CheckpointError as error:
        yield from error.faults
        return
    size = checkpoint.description.architecture.vocab_size
    if (last := max(tokenizer.get_vocab().values(), default=0)) >= size:
        yield Fault(TOKENIZER, f"has token id {last}, but the model has {size} embeddings")
