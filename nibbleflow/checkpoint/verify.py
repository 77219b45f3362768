"""The full check of a model folder: structure, values, tokenizer, and hashes where a manifest has them."""

from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open

from nibbleflow.checkpoint.description import TOKENIZER
from nibbleflow.checkpoint.folder import Checkpoint, open_checkpoint
from nibbleflow.checkpoint.inventory import needed_tensors
from nibbleflow.checkpoint.manifest import manifest_faults, read_manifest
from nibbleflow.checkpoint.parameters import EMBEDDING, HEAD
from nibbleflow.checkpoint.tokenizer import load_tokenizer
from nibbleflow.checkpoint.values import UNTIED_HEAD, find_unusable
from nibbleflow.errors import CheckpointError, Fault


def verify(folder: Path) -> Checkpoint:
    """Raises CheckpointError with every fault found."""
    faults: list[Fault] = []
    try:
        if folder.is_dir() and (manifest := read_manifest(folder)):
            faults += manifest_faults(folder, manifest.files)
    except CheckpointError as error:
        faults += error.faults
    try:
        checkpoint = open_checkpoint(folder)
        faults += [*_value_faults(checkpoint), *_tokenizer_faults(checkpoint)]
    except CheckpointError as error:
        faults += error.faults
    if faults:
        raise CheckpointError(folder, dict.fromkeys(faults))
    return checkpoint


def _value_faults(checkpoint: Checkpoint) -> Iterator[Fault]:
    files = {shard.name: safe_open(checkpoint.folder / shard.name, "pt") for shard in checkpoint.shards}

    def read(name: str) -> torch.Tensor:
        return files[checkpoint.tensors[name].shard].get_tensor(name)

    for name, _ in needed_tensors(checkpoint.description):
        if checkpoint.tensors[name].dtype != "U8":  # every 4-bit code is a number
            flag, problem = find_unusable(name.rpartition(".")[2], read(name)[None])
            if flag:
                yield Fault(name, problem)
    head, tied = f"{HEAD}.weight", checkpoint.description.architecture.tied_head
    if tied and head in checkpoint.tensors and not (read(head) == read(f"{EMBEDDING}.weight")).all():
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
