"""The jobs that release and resume an engine's memory, and the record of what is released."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

from nibbleflow.engine.jobs import Job
from nibbleflow.engine.options import KV_CACHE, WEIGHTS
from nibbleflow.engine.parallel.transaction import DistributedArena
from nibbleflow.errors import NibbleflowError

NEEDED_TO_SERVE = frozenset([WEIGHTS, KV_CACHE])  # CUDA graphs keep their memory, so their tag holds nothing


class MemoryJob(Job):
    """A change to the memory under some tags. `released` is the engine's set of what some rank may lack."""

    def __init__(
        self, command_id: int, tags: list[str], weights: DistributedArena, released: set[str]
    ) -> None:
        super().__init__(command_id)
        self._tags = tags
        self._weights = weights
        self._released = released


class ReleaseJob(MemoryJob):
    """Releases memory, if `flush` finds the engine idle and drops its prefix cache."""

    def __init__(
        self,
        command_id: int,
        tags: list[str],
        weights: DistributedArena,
        released: set[str],
        flush: Callable[[], int],
    ) -> None:
        super().__init__(command_id, tags, weights, released)
        self._flush = flush

    def start(self, executor: Executor) -> None:
        if num_blocking := self._flush():
            self.future = Future()
            cause = f"Memory not released: {num_blocking} requests are running or waiting. Pause first."
            self.future.set_exception(NibbleflowError(cause))
            return
        self._new_tags = NEEDED_TO_SERVE.intersection(self._tags) - self._released
        self._released.update(self._new_tags)  # no step starts from here on
        super().start(executor)

    def _run(self) -> dict[str, Any]:
        try:
            self._weights.release_memory(self._tags)
        except NibbleflowError:  # as when a backup finds no room
            self._weights.resume_memory(sorted(self._new_tags))
            self._released.difference_update(self._new_tags)
            raise
        return {}


class ResumeJob(MemoryJob):
    """Takes memory again."""

    def _run(self) -> dict[str, Any]:
        self._weights.resume_memory(self._tags)
        self._released.difference_update(self._tags)
        return {}
