"""The unfinished output of a streaming run, from which an interrupted run carries on."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from nibbleflow.errors import NibbleflowError
from nibbleflow.files.atomic import draft_of, require_room, resumable_folder
from nibbleflow.quantize.report import QuantizationReport

log = logging.getLogger(__name__)
PROGRESS = ".progress"


class Progress(NamedTuple):
    layers_done: int
    streams: torch.Tensor
    report: QuantizationReport


class Draft:
    """`key` covers all that decides the output's bytes. Work done under another key is thrown away."""

    def __init__(self, folder: Path, key: str) -> None:
        self.folder = folder
        self._key = key
        self.saved = None
        try:
            with safe_open(folder / PROGRESS, "pt") as file:
                if (notes := file.metadata())["key"] == key:
                    report = QuantizationReport.model_validate_json(notes["report"])
                    self.saved = Progress(
                        int(notes["layers_done"]), file.get_tensor("streams").clone(), report
                    )
                    return
            log.info("Starting again: the interrupted run had other inputs")
        except (FileNotFoundError, SafetensorError):
            pass
        for path in folder.iterdir():
            path.unlink()

    def save(self, progress: Progress) -> None:
        notes = {"key": self._key, "layers_done": str(progress.layers_done)}
        pending = self.folder / f"{PROGRESS}.new"
        save_file(
            {"streams": progress.streams}, pending, notes | {"report": progress.report.model_dump_json()}
        )
        with pending.open("r+b") as file:
            os.fsync(file)
        pending.replace(self.folder / PROGRESS)


@contextmanager
def open_draft(target: Path, key: str, size: int) -> Iterator[Draft]:
    """Becomes `target` if nothing is raised. It is kept if there is progress that a rerun could use."""

    def has_progress(error: BaseException) -> bool:
        return not isinstance(error, NibbleflowError) and (draft_of(target) / PROGRESS).exists()

    with resumable_folder(target, has_progress, wait=False) as folder:
        draft = Draft(folder, key)
        require_room(target.resolve(), size - sum(path.stat().st_blocks * 512 for path in folder.iterdir()))
        yield draft
        for path in folder.glob(f"{PROGRESS}*"):
            path.unlink()
