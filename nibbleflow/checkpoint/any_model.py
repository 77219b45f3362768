"""Reads a model of any architecture, and imports transformers, which is slow, only where it must."""

from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from nibbleflow.checkpoint.description import ModelSummary, Overrides, describe
from nibbleflow.checkpoint.folder import Checkpoint, open_checkpoint
from nibbleflow.errors import NotBuiltInError

if TYPE_CHECKING:
    from nibbleflow.checkpoint.pretrained.folder import PretrainedCheckpoint

AnyCheckpoint: TypeAlias = "Checkpoint | PretrainedCheckpoint"


def summarize_model(folder: Path, overrides: Overrides = None) -> ModelSummary:
    """Accept or refuse a model from its configuration files, before any weight is fetched."""
    try:
        return describe(folder, overrides).summary
    except NotBuiltInError as error:
        obstacle = str(error)
    from nibbleflow.checkpoint.pretrained.folder import summarize_pretrained

    return summarize_pretrained(folder, overrides, obstacle)


def open_model(folder: Path, overrides: Overrides = None) -> AnyCheckpoint:
    """Open a whole checkpoint. It is a `Checkpoint` exactly if the built-in engine can read it."""
    try:
        return open_checkpoint(folder, overrides)
    except NotBuiltInError as error:
        obstacle = str(error)
    from nibbleflow.checkpoint.pretrained.folder import open_pretrained

    return open_pretrained(folder, overrides, obstacle)
