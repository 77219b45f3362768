"""Jobs on the weights. Their long part is done on another thread while the engine serves."""

import logging
import time
from concurrent.futures import Executor, Future
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import xxhash

from nibbleflow.checkpoint.chat import ChatConfig, read_chat
from nibbleflow.checkpoint.folder import Checkpoint, open_checkpoint, open_partial
from nibbleflow.engine.kv_cache import require_fitting_scales
from nibbleflow.engine.messages import CommandReply
from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.parallel.transaction import Transaction
from nibbleflow.engine.weights.arena import Arena, StagedWeights
from nibbleflow.errors import NibbleflowError, RestartNeededError
from nibbleflow.options.common import HubOptions
from nibbleflow.registry.locate import download_partial, is_bucket, locate
from nibbleflow.settings import work_folder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReloadRequest:
    model_path: str
    weight_version: str | None = None
    abort_all_requests: bool = False
    partial: bool = False
    revision: str | None = None


def open_update(folder: Path, partial: bool, arena: Arena, options: EngineOptions) -> Checkpoint:
    base = arena.fingerprint.description
    overrides = options.model_overrides
    checkpoint = open_partial(folder, base, overrides) if partial else open_checkpoint(folder, overrides)
    require_fitting_scales(checkpoint, options.kv_cache_dtype)
    return checkpoint


class Reload:
    def __init__(self, command_id: int, order: ReloadRequest, options: EngineOptions) -> None:
        self._command_id = command_id
        self.order = order
        self._options = options
        self.work: Future[StagedWeights] | None = None
        self.chat: ChatConfig | None = None  # a partial update keeps the old one
        self._seconds: dict[str, float] = {}
        self._received = self._marked = time.perf_counter()

    def begin(self, executor: Executor, weights: Transaction) -> None:
        self.work = executor.submit(self._prepare, weights)

    def _prepare(self, weights: Transaction) -> StagedWeights:
        self.mark("queue")
        # A trainer names a new prefix at every step, and the downloads would fill the disk.
        with work_folder() if is_bucket(self.order.model_path) else nullcontext() as scratch:
            folder = self._fetch(scratch)
            self.mark("fetch")
            checkpoint = open_update(folder, self.order.partial, weights.arena, self._options)
            self.chat = None if self.order.partial else read_chat(folder)
            self.mark("inspect")
            staged = weights.prepare(checkpoint)
        self.mark("stage")
        return staged

    def mark(self, phase: str) -> None:
        """Ends a phase; the next begins now."""
        now = time.perf_counter()
        self._seconds[phase] = round(now - self._marked, 4)
        self._marked = now

    def reply(self, error: BaseException | None) -> CommandReply:
        details = {"seconds": self._seconds | {"total": round(time.perf_counter() - self._received, 4)}}
        if error is None:
            return CommandReply(self._command_id, True, "Succeeded to update model weights.", details)
        log.warning("Reload refused: %s", cause := explain(error))
        message = f"{cause}\nThe old weights are still serving."
        advice = {"restart_needed": isinstance(error, RestartNeededError)}
        return CommandReply(self._command_id, False, message, {**details, **advice})

    def _fetch(self, scratch: Path | None) -> Path:
        order = self.order
        options = self._options
        if order.partial and scratch:
            return download_partial(order.model_path, scratch)
        hub = HubOptions(revision=order.revision, cache_dir=options.cache_dir, offline=options.offline)
        return locate(order.model_path, options.store, hub, scratch).path


class Checksum:
    def __init__(self, command_id: int) -> None:
        self._command_id = command_id
        self.work: Future[list[str]] | None = None

    def begin(self, executor: Executor, weights: Transaction) -> None:
        self.work = executor.submit(weights.checksums)

    def reply(self) -> CommandReply:
        assert self.work is not None
        if error := self.work.exception():
            return CommandReply(self._command_id, False, explain(error))
        ranks = self.work.result()
        whole = ranks[0] if len(ranks) == 1 else xxhash.xxh3_128_hexdigest("".join(ranks).encode())
        return CommandReply(self._command_id, True, "Success.", {"checksum": whole, "ranks": ranks})


def explain(error: BaseException) -> str:
    expected = isinstance(error, NibbleflowError | OSError)
    cause = str(error) if expected else f"{type(error).__name__}: {error}"
    if not expected:
        log.error("An unexpected failure", exc_info=error)
    # Its frames hold gigabytes of read buffers, in a cycle that would last until a full collection.
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return cause.encode(errors="replace").decode()  # a file's name need not be valid Unicode
