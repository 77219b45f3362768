"""One reload: prepared on another thread while the old weights serve, then committed between two steps."""

import time
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from pathlib import Path

from nibbleflow.checkpoint.folder import open_checkpoint
from nibbleflow.checkpoint.hub import HubOptions
from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.weights.arena import Arena, Staged
from nibbleflow.registry.locate import locate


@dataclass(frozen=True)
class ReloadOrder:
    model_path: str
    weight_version: str | None = None
    abort_all_requests: bool = False


class Reload:
    def __init__(self, command_id: int, order: ReloadOrder) -> None:
        self.command_id, self.order = command_id, order
        self.seconds: dict[str, float] = {}
        self.preparation: Future[Staged] | None = None
        self._received = self._marked = time.perf_counter()

    def begin(self, executor: Executor, arena: Arena, options: EngineOptions) -> None:
        def prepare() -> Staged:
            self.mark("queue")
            hub = HubOptions(None, Path(options.cache_dir) if options.cache_dir else None, options.offline)
            folder = locate(self.order.model_path, options.store, hub).path
            self.mark("fetch")
            checkpoint = open_checkpoint(folder)
            self.mark("inspect")
            staged = arena.prepare(checkpoint)
            self.mark("stage")
            return staged

        self.preparation = executor.submit(prepare)

    @property
    def prepared(self) -> bool:
        return self.preparation is not None and self.preparation.done()

    def mark(self, phase: str) -> None:
        """Ends a phase; the next begins now."""
        now = time.perf_counter()
        self.seconds[phase], self._marked = round(now - self._marked, 4), now

    def timings(self) -> dict[str, float]:
        return self.seconds | {"total": round(time.perf_counter() - self._received, 4)}
