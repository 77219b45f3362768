"""The staging folder of a streaming run, with the progress from which an interrupted run resumes."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch.utils._pytree import tree_map_only

from nibbleflow.errors import NibbleflowError
from nibbleflow.files.atomic import require_disk_space, resumable_folder, staging_path
from nibbleflow.quantize.report import QuantizationReport

log = logging.getLogger(__name__)
PROGRESS = ".progress"


class Progress(NamedTuple):
    """The state of a streaming run between two layers."""

    layers_done: int
    outputs: list[Any]  # of the last layer, for each batch and path: a tensor, or a tuple of tensors and None
    fingerprint: list[float]  # of the next layer's arguments
    report: QuantizationReport

    def outputs_on(self, device: torch.device) -> list[Any]:
        """Move the outputs to a device."""
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), self.outputs)


class StagingFolder:
    """The unfinished output of a run.

    `resume_key` covers all that decides the output's bytes. Work done under another key is thrown away.
    """

    def __init__(self, path: Path, resume_key: str) -> None:
        self.path = path
        self._resume_key = resume_key
        self.saved_progress = self._load_progress()
        if self.saved_progress is None:
            for stale_file in path.rglob("*"):
                if stale_file.is_file():
                    stale_file.unlink()

    def save_progress(self, progress: Progress) -> None:
        """Replace the progress file atomically."""
        tensors: dict[str, torch.Tensor] = {}

        def by_name(tensor: torch.Tensor) -> str:
            name = str(len(tensors))
            tensors[name] = tensor.cpu().clone(memory_format=torch.contiguous_format)
            return name

        metadata = {
            "key": self._resume_key,
            "layers_done": str(progress.layers_done),
            # Whatever else a layer returns is left out, and the fingerprint tells whether it was needed.
            "outputs": json.dumps(
                tree_map_only(torch.Tensor, by_name, progress.outputs), default=lambda _: None
            ),
            "fingerprint": json.dumps(progress.fingerprint),
            "report": progress.report.model_dump_json(),
        }
        temporary = self.path / f"{PROGRESS}.new"
        save_file(tensors, temporary, metadata)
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
                    named = [
                        tuple(output) if isinstance(output, list) else output
                        for output in json.loads(metadata["outputs"])
                    ]
                    outputs = tree_map_only(str, lambda name: file.get_tensor(name).clone(), named)
                    return Progress(
                        int(metadata["layers_done"]), outputs, json.loads(metadata["fingerprint"]), report
                    )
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
