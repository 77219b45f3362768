"""Reload and checksum jobs. Their slow part runs on a background thread while the engine serves."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import xxhash

from nibbleflow.checkpoint.any_model import AnyCheckpoint
from nibbleflow.checkpoint.folder import Checkpoint, open_checkpoint, open_partial
from nibbleflow.engine.drain import Drain
from nibbleflow.engine.kv_cache import check_kv_scales
from nibbleflow.engine.messages import CommandReply
from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.stall import unless_stalled
from nibbleflow.engine.text_settings import TextSettings
from nibbleflow.engine.weights.arena import Arena
from nibbleflow.errors import NibbleflowError, NotBuiltInError, RestartNeededError
from nibbleflow.options.common import HubOptions
from nibbleflow.registry.locate import download_partial, is_bucket, locate
from nibbleflow.settings import work_folder

log = logging.getLogger(__name__)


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


class ReloadableWeights(Protocol):
    """An engine's live weights, and a place to stage their successors while it serves."""

    def prepare(self, checkpoint: Any) -> Any:
        """Stage a checkpoint, and return a record that has its `identity` and its `weight_hash`."""

    def release_staging(self) -> None:
        """Free what a reload has left behind, whether or not it was committed."""

    def checksums(self) -> list[str]:
        """Return the checksum of each rank's live weights."""


def open_update(folder: Path, partial: bool, arena: Arena, options: EngineOptions) -> Checkpoint:
    """Open the whole or partial checkpoint of a reload, and check that it suits the KV cache."""

    def read() -> Checkpoint:
        if partial:
            checkpoint = open_partial(folder, arena.fingerprint.description, options.model_overrides)
        else:
            checkpoint = open_checkpoint(folder, options.model_overrides, needs_tokenizer=False)
        check_kv_scales(checkpoint, options.kv_cache_dtype)
        return checkpoint

    try:
        return unless_stalled(folder, read)
    except NotBuiltInError as error:
        raise RestartNeededError(
            f"{folder} does not fit the running engine, restart needed: {error}"
        ) from None


class ReloadJob:
    """Fetches and stages new weights in the background, and times each phase. The engine commits them."""

    def __init__(
        self,
        command_id: int,
        request: ReloadRequest,
        options: EngineOptions,
        inspect: Callable[[Path, ReloadRequest], tuple[AnyCheckpoint, TextSettings]],
    ) -> None:
        self.command_id = command_id
        self.request = request
        self._options = options
        self._inspect = inspect
        self.future: Future[Any] | None = None
        self.text: TextSettings | None = None  # set once the checkpoint is inspected
        self.phase = "queue"
        self.drain: Drain | None = None  # set once it is staged, if requests are running
        self.is_cancelled = False  # it has been answered, and only its background work has yet to end
        self._phase_seconds: dict[str, float] = {}
        self._received_at = time.perf_counter()
        self._phase_started_at = self._received_at

    def start(self, executor: Executor, weights: ReloadableWeights) -> None:
        self.future = executor.submit(self._prepare, weights)

    def begin_phase(self, phase: str) -> None:
        """Record how long the current phase took, and begin the next, unless the job was cancelled."""
        if self.is_cancelled:
            raise NibbleflowError("The reload was cancelled.")
        now = time.perf_counter()
        self._phase_seconds[self.phase] = round(now - self._phase_started_at, 4)
        self._phase_started_at = now
        self.phase = phase

    def reply(self, error: BaseException | None) -> CommandReply:
        """Build the command's reply, with the time of each phase. No error means success."""
        total_seconds = round(time.perf_counter() - self._received_at, 4)
        details: dict[str, Any] = {"seconds": self._phase_seconds | {"total": total_seconds}}
        if error is None:
            assert self.future is not None and self.text is not None
            details["weight_hash"] = self.future.result().weight_hash
            details["warnings"] = list(self.text.warnings)
            details["kept_chat_template"] = self.text.kept_chat_template
            return CommandReply(self.command_id, True, "Succeeded to update model weights.", details)
        cause = describe_failure(error)
        log.warning("Reload refused: %s", cause)
        details["restart_needed"] = isinstance(error, RestartNeededError)
        return CommandReply(self.command_id, False, f"{cause}\nThe old weights are still serving.", details)

    def _prepare(self, weights: ReloadableWeights) -> Any:
        """Fetch, inspect and stage the checkpoint. This runs on the background thread."""
        self.begin_phase("fetch")
        # Downloads are temporary: a trainer names a new prefix at every step, and they would fill the disk.
        download_context = work_folder() if is_bucket(self.request.model_path) else nullcontext()
        with download_context as download_folder:
            folder = unless_stalled(self.request.model_path, partial(self._fetch, download_folder))
            self.begin_phase("inspect")
            checkpoint, self.text = self._inspect(folder, self.request)
            self.begin_phase("stage")
            staged = weights.prepare(checkpoint)
        expected_hash = self.request.expected_weight_hash
        if expected_hash not in (None, staged.weight_hash):
            raise NibbleflowError(
                f"The weights in {self.request.model_path} have the hash {staged.weight_hash}, not the "
                f"expected {expected_hash}. The save is unfinished, or another has replaced it."
            )
        self.begin_phase("drain")
        return staged

    def _fetch(self, download_folder: Path | None) -> Path:
        """Return the checkpoint's local folder, after downloading it if necessary."""
        request = self.request
        options = self._options
        if request.partial and download_folder:
            return download_partial(request.model_path, download_folder)
        hub = HubOptions(revision=request.revision, cache_dir=options.cache_dir, offline=options.offline)
        return locate(request.model_path, options.store, hub, download_folder).path


class ChecksumJob:
    """Hashes the live weights of every rank in the background."""

    def __init__(self, command_id: int) -> None:
        self.command_id = command_id
        self.is_cancelled = False
        self.future: Future[list[str]] | None = None

    def start(self, executor: Executor, weights: ReloadableWeights) -> None:
        self.future = executor.submit(weights.checksums)

    def reply(self) -> CommandReply:
        """Build the command's reply, with each rank's checksum and one for them all."""
        assert self.future is not None
        if error := self.future.exception():
            return CommandReply(self.command_id, False, describe_failure(error))
        rank_checksums = self.future.result()
        if len(rank_checksums) == 1:
            checksum = rank_checksums[0]
        else:
            checksum = xxhash.xxh3_128_hexdigest("".join(rank_checksums).encode())
        return CommandReply(
            self.command_id, True, "Success.", {"checksum": checksum, "ranks": rank_checksums}
        )


def describe_failure(error: BaseException) -> str:
    """Return a message for the error and drop its traceback. An unexpected error is logged first."""
    if isinstance(error, NibbleflowError | OSError):
        cause = str(error)
    else:
        cause = f"{type(error).__name__}: {error}"
        log.error("An unexpected failure", exc_info=error)
    # Its frames hold gigabytes of read buffers, in a cycle that would last until a full collection.
    error.__traceback__ = None
    error.__context__ = None
    error.__cause__ = None
    return cause.encode(errors="replace").decode()  # a file's name need not be valid Unicode
