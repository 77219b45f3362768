"""Recognizes what transformers' Trainer writes."""

import re
from collections.abc import Collection, Iterable

TRAINER_STATE = "trainer_state.json"  # the last file of a checkpoint to be written
TRAINER_FILES = (TRAINER_STATE, "training_args.bin", "optimizer.pt", "optimizer.bin")
CHECKPOINT = re.compile(r"checkpoint-([0-9]+)")


def is_from_trainer(files: Collection[str]) -> bool:
    """Say whether a folder with these files holds a trainer's state beside its model."""
    return any(name in files for name in TRAINER_FILES)


def latest_first(folders: Iterable[str]) -> list[str]:
    """Select the checkpoint-N folders, and sort them by their step."""
    steps = {name: int(match[1]) for name in folders if (match := CHECKPOINT.fullmatch(name))}
    return sorted(steps, key=lambda name: -steps[name])
