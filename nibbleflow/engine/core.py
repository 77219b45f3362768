"""The engine's main loop: takes orders, runs steps one ahead of the device, and commits reloads."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from nibbleflow.checkpoint.folder import Checkpoint, open_checkpoint
from nibbleflow.engine.backend import start_backend
from nibbleflow.engine.messages import MAX_STOP_TOKENS, Abort, Command, Generate, Reply, Report, Serving
from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.reload import Reload, ReloadOrder
from nibbleflow.engine.runner import RunningStep
from nibbleflow.engine.scheduler import Scheduler
from nibbleflow.engine.weights.arena import UndoFailedError
from nibbleflow.errors import NibbleflowError, RestartNeededError
from nibbleflow.kernels.rope import PAGE

log = logging.getLogger(__name__)


class Engine:
    """Single-threaded: call `handle` and `advance` from one thread. Results go to `report`."""

    def __init__(
        self,
        folder: Path,
        options: EngineOptions,
        report: Callable[[Report], None],
        model_path: str | None = None,
        weight_version: str | None = None,
    ) -> None:
        checkpoint = open_checkpoint(folder)
        self.backend = start_backend(checkpoint, options)
        self._options, self._report = options, report
        self._overlap = self.backend.arena.live.buffer.is_cuda
        self._step: RunningStep | None = None
        self._paused = False
        self._reloads: deque[Reload] = deque()
        self._background = ThreadPoolExecutor(1, "reload")
        self.backend.runner.canary()
        if self._overlap:
            self._warm_up()
        self.scheduler = Scheduler(self.backend.limits, not options.disable_radix_cache, report)
        self._publish(checkpoint, model_path or str(folder), weight_version or self.backend.identity)

    @property
    def has_background_work(self) -> bool:
        return bool(self._reloads)

    def handle(self, order: Generate | Abort | Command) -> None:
        if isinstance(order, Generate):
            self.scheduler.add(order)
        elif isinstance(order, Abort):
            self.scheduler.abort(order.ids)
        elif order.name == "reload":
            self._reloads.append(Reload(order.id, ReloadOrder(**order.arguments)))
        elif order.name == "flush":
            self._flush(order.id)
        else:
            raise ValueError(f"unknown command {order.name}")

    def advance(self) -> bool:
        """Does a step's worth of work. False means that there is none until an order or a reload is ready."""
        draining = self._advance_reloads()
        batch = None if self._paused else self.scheduler.schedule(not draining, self._step is not None)
        launched = self.backend.runner.launch(batch) if batch else None
        worked = self._finish_step()
        self._step = launched
        if not self._overlap:
            self._finish_step()
        return worked or launched is not None

    def _finish_step(self) -> bool:
        if (step := self._step) is None:
            return False
        self._step = None
        tokens, scores = step.wait()
        for message in scores:
            self._report(message)
        self.scheduler.complete(step.draws, tokens)
        return True

    def _warm_up(self) -> None:
        """Compiles what only prompts and sampling use, so that no request waits for a compiler."""
        limits = self.backend.limits
        scheduler = Scheduler(limits, False, lambda _: None)
        for length in sorted({min(size, limits.context - 2) for size in (2, 24, 200, 1024)}):
            scheduler.add(Generate(length, [0] * length, max_new_tokens=2, temperature=1.0, logprobs=True))
            while batch := scheduler.schedule(admit_new=True, step_running=False):
                scheduler.complete(batch.draws, self.backend.runner.launch(batch).wait()[0])

    def _flush(self, command_id: int) -> None:
        if count := self.scheduler.unfinished:
            self._report(
                Reply(command_id, False, f"Cache not flushed: {count} requests are running or waiting.")
            )
            return
        self.scheduler.pool.forget()
        self._report(Reply(command_id, True, "Cache flushed."))

    def _advance_reloads(self) -> bool:
        """True while a prepared reload waits for running requests; new ones are then held back."""
        while self._reloads:
            reload = self._reloads[0]
            if reload.preparation is None:
                reload.begin(self._background, self.backend.arena, self._options)
            if not reload.prepared:
                return False
            try:
                if not self._commit(reload):
                    return True
                reply = Reply(reload.command_id, True, "Succeeded to update model weights.")
            except UndoFailedError:
                raise
            except Exception as error:
                expected = isinstance(error, NibbleflowError | OSError)
                log.warning("Reload refused: %s", error, exc_info=not expected)
                cause = str(error) if expected else f"{type(error).__name__}: {error}"
                reply = Reply(reload.command_id, False, f"{cause}\nThe old weights are still serving.")
                reply.details["restart_needed"] = isinstance(error, RestartNeededError)
            self._reloads.popleft()
            self.backend.arena.release_staging()
            reply.details |= {"weight_version": self.scheduler.weight_version, "seconds": reload.timings()}
            self._report(reply)
        return False

    def _commit(self, reload: Reload) -> bool:
        assert reload.preparation is not None
        staged, order = reload.preparation.result(), reload.order
        if order.abort_all_requests:
            self.scheduler.abort(None)
        if self.scheduler.has_started_requests:
            return False
        self._finish_step()
        reload.mark("drain")
        self.backend.arena.commit(staged, self.backend.runner.canary)
        self.scheduler.pool.forget()
        self._publish(staged.checkpoint, order.model_path, order.weight_version or staged.identity)
        reload.mark("commit")
        log.info("Serving %s, weight version %s", order.model_path, self.scheduler.weight_version)
        return True

    def _publish(self, checkpoint: Checkpoint, model_path: str, weight_version: str) -> None:
        description, limits = checkpoint.description, self.backend.limits
        self.scheduler.weight_version = weight_version
        self.scheduler.end_tokens = description.stop_token_ids[:MAX_STOP_TOKENS]
        self.info: dict[str, Any] = {
            "model_path": model_path,
            "tokenizer_path": str(checkpoint.folder),
            "is_generation": True,
            "weight_version": weight_version,
            "preferred_sampling_params": None,
            "model_type": description.architecture.model_type,
            "architectures": [description.architecture.name],
            "quantization": description.format,
            "vocab_size": description.architecture.vocab_size,
            "context_length": limits.context,
            "max_running_requests": limits.running,
            "max_total_tokens": (limits.pages - 1) * PAGE,
            "weight_bytes": self.backend.arena.live.layout.size,
            "execution": self.backend.path,
        }
        self._report(Serving(self.info))
