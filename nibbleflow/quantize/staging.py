"""The staging folder of a streaming run, with the progress from which an interrupted run resumes."""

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
from nibbleflow.files.atomic import require_disk_space, resumable_folder, staging_path
from nibbleflow.quantize.report import QuantizationReport

log = logging.getLogger(__name__)
PROGRESS = ".progress"
RESIDUALS_TENSOR = "streams"  # their name in the progress file


class Progress(NamedTuple):
    """The state of a streaming run between two layers."""

    layers_done: int
    residuals: torch.Tensor  # [paths, tokens, hidden]: the next layer's input
    report: QuantizationReport


class StagingFolder:
    """The unfinished output of a run.

    `resume_key` covers all that decides the output's bytes. Work done under another key is thrown away.
    """

    def __init__(self, path: Path, resume_key: str) -> None:
        self.path = path
        self._resume_key = resume_key
        self.saved_progress = self._load_progress()
        if self.saved_progress is None:
            for stale_file in path.iterdir():
                stale_file.unlink()

    def save_progress(self, progress: Progress) -> None:
        """Replace the progress file atomically."""
        metadata = {
            "key": self._resume_key,
            "layers_done": str(progress.layers_done),
            "report": progress.report.model_dump_json(),
        }
        temporary = self.path / f"{PROGRESS}.new"
        save_file({RESIDUALS_TENSOR: progress.residuals}, temporary, metadata)
        with temporary.open("r+b") as file:
            os.fsync(file)
        temporary.replace(self.path / PROGRESS)

    def _load_progress(self) -> Progress | None:
        """Read the progress file, unless it is missing, damaged or from a run with other inputs."""
        try:
            with safe_open(self.path / PROGRESS, "pt") as file:
                metadata = file.metadata()
                if metadata["key"] == self._resume_key:
                    report = QuantizationReport.model_validate_json(metadata["report"])
                    residuals = file.get_tensor(RESIDUALS_TENSOR).clone()
                    return Progress(int(metadata["layers_done"]), residuals, report)
        except (FileNotFoundError, SafetensorError):
            return None
        log.info("Starting again: the interrupted run had other inputs")
        return None


@contextmanager
def open_staging_folder(target: Path, resume_key: str, size: int) -> Iterator[StagingFolder]:
    """Yield a folder to fill with about `size` bytes, which becomes `target` if nothing is raised.

    After an error, it is kept if it holds progress that a rerun could use.
    """

    def is_resumable(error: BaseException) -> bool:
        return not isinstance(error, NibbleflowError) and (staging_path(target) / PROGRESS).exists()

    with resumable_folder(target, is_resumable, wait=False) as folder:
        staging = StagingFolder(folder, resume_key)
        allocated_bytes = sum(path.stat().st_blocks * 512 for path in folder.iterdir())
        require_disk_space(target.resolve(), size - allocated_bytes)
        yield staging
        for path in folder.glob(f"{PROGRESS}*"):
            path.unlink()
