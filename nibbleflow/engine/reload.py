"""The job that fetches, inspects and stages a checkpoint."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from nibbleflow.checkpoint.any_model import AnyCheckpoint
from nibbleflow.checkpoint.folder import Checkpoint, open_checkpoint, open_partial
from nibbleflow.engine.jobs import ReloadableWeights, UpdateJob
from nibbleflow.engine.kv_cache import check_kv_scales
from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.stall import unless_stalled
from nibbleflow.engine.text_settings import TextSettings
from nibbleflow.engine.weights.arena import Arena
from nibbleflow.errors import NibbleflowError, NotBuiltInError, RestartNeededError
from nibbleflow.options.common import HubOptions
from nibbleflow.registry.adapters import AdapterOnBase
from nibbleflow.registry.locate import download_partial, find_model, is_bucket
from nibbleflow.settings import work_folder


@dataclass(frozen=True)
class ReloadRequest:
    """The arguments of the reload command."""

    model_path: str
    weight_version: str | None = None
    abort_all_requests: bool = False
    partial: bool = False  # the checkpoint holds only the tensors that change
    revision: str | None = None
    expected_weight_hash: str | None = None
    keep_tokenizer: bool = False  # the checkpoint's tokenizer and chat template are not read
    base_model: str | None = None  # for an adapter, if not the one that it names


def open_update(folder: Path, partial: bool, arena: Arena, options: EngineOptions) -> Checkpoint:
    """Open the whole or partial checkpoint of a reload, and check that it suits the KV cache."""

    def read() -> Checkpoint:
        if partial:
            checkpoint = open_partial(folder, arena.fingerprint.description, options.config_overrides)
        else:
            checkpoint = open_checkpoint(folder, options.config_overrides, needs_tokenizer=False)
        check_kv_scales(checkpoint, options.kv_cache_dtype)
        return checkpoint

    try:
        return unless_stalled(folder, read)
    except NotBuiltInError as error:
        raise RestartNeededError(
            f"{folder} does not fit the running engine, restart needed: {error}"
        ) from None


class ReloadJob(UpdateJob):
    """An update whose weights are in files."""

    def __init__(
        self,
        command_id: int,
        request: ReloadRequest,
        options: EngineOptions,
        weights: ReloadableWeights,
        inspect: Callable[[Path, ReloadRequest], tuple[AnyCheckpoint, TextSettings]],
    ) -> None:
        super().__init__(command_id, request.model_path, request.weight_version, request.abort_all_requests)
        self._request = request
        self._options = options
        self._weights = weights
        self._inspect = inspect

    def _run(self) -> Any:
        """Fetch, inspect and stage the checkpoint."""
        self.begin_phase("fetch")
        # Downloads are temporary: a trainer names a new prefix at every step, and they would fill the disk.
        needs_scratch = is_bucket(self.model_path) or self._options.quantizes_online
        with work_folder() if needs_scratch else nullcontext() as scratch:
            folder, adapter = unless_stalled(self.model_path, partial(self._fetch, scratch))
            self.begin_phase("inspect")
            checkpoint, self.text = self._inspect(folder, self._request)
            if isinstance(checkpoint, Checkpoint):
                checkpoint = replace(checkpoint, adapter=adapter)
            self.begin_phase("stage")
            staged = self._weights.prepare(checkpoint)
        expected_hash = self._request.expected_weight_hash
        if expected_hash not in (None, staged.weight_hash):
            raise NibbleflowError(
                f"The weights in {self.model_path} have the hash {staged.weight_hash}, not the "
                f"expected {expected_hash}. The save is unfinished, or another has replaced it."
            )
        self.begin_phase("drain")
        return staged

    def _fetch(self, scratch: Path | None) -> tuple[Path, Path | None]:
        """Return the checkpoint's local folder, and that of any adapter which is still to be merged."""
        request = self._request
        options = self._options
        if request.partial and scratch and is_bucket(request.model_path):
            return download_partial(request.model_path, scratch), None
        hub = HubOptions(revision=request.revision, cache_dir=options.cache_dir, offline=options.offline)
        found = find_model(request.model_path, options.store, hub, request.base_model)
        # Writing the merged model at every step of a training run would take long, and fill the disk.
        merges_online = options.quantizes_online and not request.partial
        if (
            isinstance(found, AdapterOnBase)
            and merges_online
            and scratch
            and (folders := found.fetch_unmerged(scratch))
        ):
            return folders
        return found.fetch(scratch if is_bucket(request.model_path) else None).path, None
