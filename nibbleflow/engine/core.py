"""The engine's main loop: takes orders, runs steps one ahead of the device, and commits reloads."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nibbleflow.checkpoint.chat import read_chat
from nibbleflow.checkpoint.folder import Checkpoint, open_checkpoint
from nibbleflow.engine.backends.start import resolve_options, start_backend
from nibbleflow.engine.messages import (
    Abort,
    Command,
    CommandReply,
    GenerateRequest,
    LoadReport,
    Serving,
    WorkerMessage,
)
from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.parallel.followers import Followers
from nibbleflow.engine.parallel.transaction import Transaction
from nibbleflow.engine.reload import Checksum, Reload, ReloadRequest
from nibbleflow.engine.runner import RunningStep
from nibbleflow.engine.scheduler import Scheduler
from nibbleflow.engine.weights.arena import StagedWeights, UndoFailedError
from nibbleflow.errors import NibbleflowError
from nibbleflow.kernels.rope import PAGE_SIZE

log = logging.getLogger(__name__)
HELD_IN_PLACE = (
    "{} requests are paused in_place and hold KV from the old weights. "
    "Pause with mode retract or abort, continue first, or set abort_all_requests."
)


class Engine:
    """Single-threaded: call `handle` and `advance` from one thread. Results go to `report`."""

    def __init__(
        self,
        folder: Path,
        options: EngineOptions,
        report: Callable[[WorkerMessage], None],
        model_path: str | None = None,
        weight_version: str | None = None,
        rank_lost: Callable[[str], None] = log.error,
    ) -> None:
        """`rank_lost` is called from another thread, since this one may be waiting for that rank."""
        checkpoint = open_checkpoint(folder, options.model_overrides)
        self._options = resolve_options(checkpoint, options)
        self._report = report
        self._followers = Followers(rank_lost)
        self._ranks = self._followers.start(folder, self._options)
        self.backend = start_backend(checkpoint, self._options, self._ranks)
        self._weights = Transaction(self.backend.arena, self._followers)
        self._weights.require_same_weights(self.backend.identity)
        self._overlap = self.backend.arena.live.buffer.is_cuda
        self._step: RunningStep | None = None
        self._paused = False
        self._jobs: deque[Reload | Checksum] = deque()  # one at a time, so none sees another's half-done work
        self._background = ThreadPoolExecutor(1, "reload")
        self.backend.runner.canary()
        if self._overlap:
            self._warm_up()
        self.scheduler = Scheduler(self.backend.limits, not options.disable_radix_cache, report)
        self._chat = read_chat(folder)
        self._publish(checkpoint, model_path or str(folder), weight_version or self.backend.identity)

    @property
    def has_background_work(self) -> bool:
        return bool(self._jobs)

    @property
    def load(self) -> LoadReport:
        scheduler = self.scheduler
        pages = self.backend.limits.pages - 1
        return LoadReport(
            scheduler.running, len(scheduler.waiting), 1 - scheduler.pool.available / pages, self._paused
        )

    def close(self) -> None:
        """Ends the other ranks. A worker needs no such call, as its whole process group ends with it."""
        self._followers.close()
        self._ranks.leave()

    def handle(self, order: GenerateRequest | Abort | Command) -> None:
        if isinstance(order, GenerateRequest):
            self.scheduler.add(order)
        elif isinstance(order, Abort):
            self.scheduler.abort(order.ids)
        elif order.name == "reload":
            self._jobs.append(Reload(order.id, ReloadRequest(**order.arguments), self._options))
        elif order.name == "checksum":
            self._jobs.append(Checksum(order.id))
        else:
            self._report(CommandReply(order.id, *self._obey(order.name, order.arguments)))

    def advance(self) -> bool:
        """Does a step's worth of work. False means that there is none until an order or a reload is ready."""
        if self._step and self._step.finished:  # running ahead would now only delay its answers
            return self._finish_step()
        draining = self._advance_jobs()
        batch = None if self._paused else self.scheduler.schedule(not draining, self._step is not None)
        launched = None
        if batch:
            with self.backend.arena.turn:
                launched = self.backend.runner.launch(batch)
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
        self.scheduler.complete(step.sampling, tokens)
        return True

    def _warm_up(self) -> None:
        """Compiles what only prompts and sampling use, so that no request waits for a compiler."""
        limits = self.backend.limits
        scheduler = Scheduler(limits, False, lambda _: None)
        for length in sorted({min(size, limits.context - 2) for size in (2, 24, 200, 1024)}):
            scheduler.add(
                GenerateRequest(length, [0] * length, max_new_tokens=2, temperature=1.0, logprobs=True)
            )
            while batch := scheduler.schedule(admit_new=True, step_running=False):
                scheduler.complete(batch.sampling, self.backend.runner.launch(batch).wait()[0])

    def _obey(self, name: str, arguments: dict[str, Any]) -> tuple[bool, str]:
        scheduler = self.scheduler
        if name == "flush":
            # Requests that wait through a pause hold no pages, and trainers flush at just that moment.
            if count := scheduler.running if self._paused else scheduler.unfinished:
                return False, f"Cache not flushed: {count} requests are running or waiting."
            scheduler.pool.forget()
            return True, "Cache flushed."
        if name == "pause":
            self._paused = True
            self._finish_step()
            if arguments["mode"] == "abort":
                scheduler.abort(None)
            elif arguments["mode"] == "retract":
                scheduler.retract()
            return True, "Generation paused successfully."
        if name == "continue":
            self._paused = False
            return True, "Generation continued successfully."
        if name == "rename":
            if arguments["abort_all_requests"]:
                scheduler.abort(None)
            self._announce(weight_version=arguments["new_version"])
            return True, f"Weight version updated to {arguments['new_version']}"
        raise ValueError(f"unknown command {name}")

    def _advance_jobs(self) -> bool:
        """True while a prepared reload waits for running requests; new ones are then held back."""
        while self._jobs:
            job = self._jobs[0]
            if job.work is None:
                job.begin(self._background, self._weights)
            if not (job.work and job.work.done()):
                return False
            reply = self._conclude(job) if isinstance(job, Reload) else job.reply()
            if reply is None:
                return True
            reply.details["weight_version"] = self.scheduler.weight_version
            self._jobs.popleft()
            self._report(reply)
        return False

    def _conclude(self, reload: Reload) -> CommandReply | None:
        assert reload.work is not None
        order = reload.order
        error = reload.work.exception()
        if error is None:
            if order.abort_all_requests:
                self.scheduler.abort(None)
            if self.scheduler.has_started_requests and not self._paused:
                return None
            self._finish_step()
            reload.mark("drain")
            try:
                if held := self.scheduler.running:
                    raise NibbleflowError(HELD_IN_PLACE.format(held))
                self._weights.commit(reload.work.result(), self.backend.runner.canary)
            except UndoFailedError:
                raise
            except Exception as failure:
                error = failure
            else:
                self._chat = reload.chat or self._chat
                self._switch_to(reload.work.result(), order)
                reload.mark("commit")
        self._weights.release_staging()
        return reload.reply(error)

    def _switch_to(self, staged: StagedWeights, order: ReloadRequest) -> None:
        self.scheduler.pool.forget()
        self.scheduler.restart_started()
        version = order.weight_version or staged.identity
        if staged.checkpoint.partial:
            if staged.checkpoint.description.stop_token_ids:
                self.scheduler.end_tokens = staged.checkpoint.description.stop_token_ids
            self._announce(model_path=order.model_path, weight_version=version)
        else:
            self._publish(staged.checkpoint, order.model_path, version)
        log.info("Serving %s, weight version %s", order.model_path, version)

    def _announce(self, **changes: str) -> None:
        self.info: dict[str, Any] = self.info | changes
        self.scheduler.weight_version = self.info["weight_version"]
        self._report(Serving(self.info, asdict(self._chat)))

    def _publish(self, checkpoint: Checkpoint, model_path: str, weight_version: str) -> None:
        description = checkpoint.description
        limits = self.backend.limits
        self.scheduler.end_tokens = description.stop_token_ids
        self.info = {
            "model_path": model_path,
            "tokenizer_path": str(checkpoint.folder) if checkpoint.folder.exists() else model_path,
            "is_generation": True,
            "weight_version": weight_version,
            "preferred_sampling_params": None,
            "model_type": description.architecture.model_type,
            "architectures": [description.architecture.name],
            "quantization": description.format,
            "vocab_size": description.architecture.vocab_size,
            "context_length": limits.context,
            "max_running_requests": limits.running,
            "chunked_prefill_size": limits.prefill_tokens,
            "max_total_tokens": (limits.pages - 1) * PAGE_SIZE,
            "weight_bytes": self.backend.arena.live.layout.size,
            "tokenizer_identity": self.backend.arena.fingerprint.tokenizer,
            "emulate_w4a4": self._options.emulate_w4a4,
            "tp_size": self._options.tp_size,
            "kv_cache_dtype": self._options.kv_cache_dtype,
            "enable_deterministic_inference": self._options.deterministic,
            "execution": self.backend.path,
        }
        self._announce()
