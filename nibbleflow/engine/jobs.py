"""Work on the weights that runs on a background thread, one job at a time, while the engine serves."""

import logging
import time
from abc import ABC, abstractmethod
from concurrent.futures import Executor, Future
from typing import Any, Protocol

import xxhash

from nibbleflow.engine.drain import Drain
from nibbleflow.engine.messages import CommandReply
from nibbleflow.engine.text_settings import TextSettings
from nibbleflow.errors import NibbleflowError, RestartNeededError

log = logging.getLogger(__name__)


class ReloadableWeights(Protocol):
    """An engine's live weights, and a place to stage their successors while it serves."""

    def prepare(self, checkpoint: Any) -> Any:
        """Stage a checkpoint, and return a record that has its `identity` and its `weight_hash`."""

    def release_staging(self) -> None:
        """Free what a reload has left behind, whether or not it was committed."""

    def checksums(self) -> list[str]:
        """Return the checksum of each rank's live weights."""


class Job(ABC):
    """The work behind one command."""

    def __init__(self, command_id: int) -> None:
        self.command_id = command_id
        self.future: Future[Any] | None = None  # set once its turn has come
        self.is_cancelled = False  # it has been answered, and only its background work has yet to end

    def start(self, executor: Executor) -> None:
        """Begin the work. This is called between steps."""
        self.future = executor.submit(self._run)

    def cancel(self) -> None:
        self.is_cancelled = True

    def close(self) -> None:  # noqa: B027
        """Tidy up after the job has left the queue."""

    def reply(self, error: BaseException | None) -> CommandReply:
        """Build the command's reply. No error means success."""
        if error:
            return CommandReply(self.command_id, False, describe_failure(error))
        assert self.future is not None
        return CommandReply(self.command_id, True, "Success.", self.future.result())

    @abstractmethod
    def _run(self) -> Any:
        """Do the work, on the background thread."""


class ChecksumJob(Job):
    """Hashes the live weights of every rank."""

    def __init__(self, command_id: int, weights: ReloadableWeights) -> None:
        super().__init__(command_id)
        self._weights = weights

    def _run(self) -> dict[str, Any]:
        rank_checksums = self._weights.checksums()
        if len(rank_checksums) == 1:
            checksum = rank_checksums[0]
        else:
            checksum = xxhash.xxh3_128_hexdigest("".join(rank_checksums).encode())
        return {"checksum": checksum, "ranks": rank_checksums}


class UpdateJob(Job):
    """Stages new weights, and times each phase. Its result is what the engine then commits."""

    def __init__(
        self, command_id: int, model_path: str, weight_version: str | None, aborts_requests: bool
    ) -> None:
        super().__init__(command_id)
        self.model_path = model_path
        self.weight_version = weight_version
        self.aborts_requests = aborts_requests
        self.text: TextSettings | None = None  # set once a checkpoint is inspected
        self.phase = "queue"
        self.drain: Drain | None = None  # set once it is staged, if requests are running
        self._phase_seconds: dict[str, float] = {}
        self._received_at = time.perf_counter()
        self._phase_started_at = self._received_at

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
            assert self.future is not None
            if self.text:
                details["weight_hash"] = self.future.result().weight_hash
                details["warnings"] = list(self.text.warnings)
                details["kept_chat_template"] = self.text.kept_chat_template
            return CommandReply(self.command_id, True, "Succeeded to update model weights.", details)
        cause = describe_failure(error)
        log.warning("Reload refused: %s", cause)
        details["restart_needed"] = isinstance(error, RestartNeededError)
        return CommandReply(self.command_id, False, cause, details)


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
