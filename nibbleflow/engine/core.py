"""What both engines do alike: they handle messages, pause, and commit reloads between steps."""

import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nibbleflow.checkpoint.any_model import AnyCheckpoint
from nibbleflow.engine.drain import Drain
from nibbleflow.engine.jobs import ChecksumJob, Job, ReloadableWeights, UpdateJob, describe_failure
from nibbleflow.engine.messages import (
    STILL_SERVING,
    Abort,
    Command,
    CommandReply,
    GenerateRequest,
    LoadReport,
    ModelInfoUpdate,
    WorkerMessage,
)
from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.reload import ReloadJob, ReloadRequest
from nibbleflow.engine.request_queue import RequestQueue
from nibbleflow.engine.stall import unless_stalled
from nibbleflow.engine.text_settings import TextSettings
from nibbleflow.engine.weights.arena import UndoFailedError
from nibbleflow.errors import NibbleflowError

log = logging.getLogger(__name__)
PAUSED_IN_PLACE_ERROR = (
    "{} requests are paused in_place and hold KV from the old weights. "
    "Pause with mode retract or abort, continue first, or set abort_all_requests."
)
DRAIN_REMEDY = (
    " {} requests were still running. To reload at once, pause with mode retract, or set abort_all_requests."
)


class EngineCore(ABC):
    """An engine, which sends all results to `report`. Call `handle_message` and `step` from one thread."""

    scheduler: RequestQueue
    _weights: ReloadableWeights

    def __init__(
        self, checkpoint: AnyCheckpoint, options: EngineOptions, report: Callable[[WorkerMessage], None]
    ) -> None:
        self._options = options
        self._report = report
        self._text = TextSettings.of(checkpoint)
        self._log_warnings()
        self._paused = False
        # Jobs run one at a time, so that none sees another's half-done work.
        self._jobs: deque[Job] = deque()
        self._background = ThreadPoolExecutor(1, "reload")

    @property
    def has_background_work(self) -> bool:
        return bool(self._jobs)

    @property
    def _holds_requests(self) -> bool:
        """Whether no step may run."""
        return self._paused

    @property
    def load(self) -> LoadReport:
        """The numbers of running and waiting requests, the use of the KV cache, and a reload's state."""
        scheduler = self.scheduler
        load = LoadReport(scheduler.num_running, len(scheduler.waiting), scheduler.cache_usage, self._paused)
        if self._jobs and isinstance(job := self._jobs[0], UpdateJob):
            load.reload_id = job.command_id
            load.reload_phase = "cancelled" if job.is_cancelled else job.phase
            load.holds_new_requests = bool(job.drain and job.drain.holds_new_requests)
        return load

    def handle_message(self, message: GenerateRequest | Abort | Command) -> None:
        """Act on a message from the front process. Requests, reloads and checksums are only queued."""
        if isinstance(message, GenerateRequest):
            self.scheduler.add_request(message)
        elif isinstance(message, Abort):
            self.scheduler.abort(message.ids)
        elif message.name == "reload":
            request = ReloadRequest(**message.arguments)
            self._jobs.append(ReloadJob(message.id, request, self._options, self._weights, self._inspect))
        elif message.name == "checksum":
            self._jobs.append(ChecksumJob(message.id, self._weights))
        elif message.name == "cancel":
            self._cancel(message.id, message.arguments["reason"])
        else:
            success, text = self._run_command(message.name, message.arguments)
            self._report(CommandReply(message.id, success, text))

    @abstractmethod
    def step(self) -> bool:
        """Do some work. Return False if there is none until a message arrives or a job is ready."""

    @abstractmethod
    def close(self) -> None:
        """Stop whatever the engine has started."""

    @abstractmethod
    def _finish_step(self) -> bool:
        """Wait for a step that is still running, and report its output. Return whether there was one."""

    @abstractmethod
    def _open_update(self, folder: Path, partial: bool) -> AnyCheckpoint:
        """Open the checkpoint of a reload. This runs on the background thread."""

    @abstractmethod
    def _commit(self, staged: Any) -> None:
        """Serve the staged weights if they pass the canary. Otherwise keep the old ones, and raise."""

    @abstractmethod
    def _announce_reload(self, staged: Any, model_path: str, version: str) -> None:
        """Tell the front process about the weights that were committed."""

    def _inspect(self, folder: Path, request: ReloadRequest) -> tuple[AnyCheckpoint, TextSettings]:
        """Open a reload's checkpoint and read its text settings. This runs on the background thread."""
        checkpoint = self._open_update(folder, request.partial)
        read = self._text.after_partial_update if request.partial else self._text.after_reload
        return checkpoint, unless_stalled(folder, lambda: read(checkpoint, request.keep_tokenizer))

    def _log_warnings(self) -> None:
        for warning in self._text.warnings:
            log.warning("%s", warning)

    def _run_command(self, name: str, arguments: dict[str, Any]) -> tuple[bool, str]:
        """Run a command that finishes at once. Return whether it succeeded, and the reply's text."""
        scheduler = self.scheduler
        if name == "flush":
            if num_blocking := self._flush():
                return False, f"Cache not flushed: {num_blocking} requests are running or waiting."
            return True, "Cache flushed."
        if name == "pause":
            self._paused = True
            self._finish_step()
            if arguments["mode"] == "abort":
                scheduler.abort(None)
            elif arguments["mode"] == "retract":
                scheduler.retract_all()
            return True, "Generation paused successfully."
        if name == "continue":
            self._paused = False
            return True, "Generation continued successfully."
        if name == "rename":
            if arguments["abort_all_requests"]:
                scheduler.abort(None)
            self._update_model_info(weight_version=arguments["new_version"])
            return True, f"Weight version updated to {arguments['new_version']}"
        raise ValueError(f"unknown command {name}")

    def _flush(self) -> int:
        """Drop the prefix cache if the engine is idle. Return the number of requests that prevent it."""
        scheduler = self.scheduler
        # Requests that wait through a pause hold no pages, and trainers flush at just that moment.
        num_blocking = scheduler.num_running if self._holds_requests else scheduler.num_unfinished
        if not num_blocking:
            self._finish_step()
            scheduler.reset_prefix_cache()
        return num_blocking

    def _find_job(self, command_id: int) -> Job | None:
        return next((job for job in self._jobs if job.command_id == command_id), None)

    def _cancel(self, command_id: int, reason: str | None) -> None:
        """Answer a job with a failure, unless it has ended. Work that has begun ends with its phase."""
        job = self._find_job(command_id)
        if job is None or job.is_cancelled:
            return
        job.cancel()
        if job.future is None:
            self._jobs.remove(job)
            job.close()
        if reason is None or not isinstance(job, UpdateJob):
            self._answer(CommandReply(command_id, False, reason or "Cancelled."))
            return
        cause = f"{reason} The reload was cancelled in its {job.phase} phase."
        if job.phase == "drain":
            cause += DRAIN_REMEDY.format(len(self.scheduler.started_requests()))
        self._answer_update(job, NibbleflowError(cause))

    def _answer(self, reply: CommandReply) -> None:
        reply.details["weight_version"] = self.scheduler.weight_version
        self._report(reply)

    def _answer_update(self, job: UpdateJob, error: BaseException | None) -> None:
        reply = job.reply(error)
        if error and self.load.has_weights:
            reply.message += STILL_SERVING
        self._answer(reply)

    def _advance_jobs(self) -> bool:
        """Start the first queued job, and reply to each job that is done.

        Return True while a staged reload holds new requests back, so that the running ones can drain.
        """
        while self._jobs:
            job = self._jobs[0]
            if job.future is None:
                job.start(self._background)
            if not (job.future and job.future.done()):
                return False
            error = job.future.exception()
            if job.is_cancelled:
                if error:
                    describe_failure(error)  # frees its buffers
                self._weights.release_staging()
            elif not isinstance(job, UpdateJob):
                self._answer(job.reply(error))
            elif error is None and (drain := self._drain(job)):
                return drain.holds_new_requests
            else:
                error = error or self._try_commit(job)
                self._weights.release_staging()
                self._answer_update(job, error)
            self._jobs.popleft().close()
        return False

    def _drain(self, job: UpdateJob) -> Drain | None:
        """Return what a staged reload is waiting on, or None if it can commit now."""
        scheduler = self.scheduler
        if job.aborts_requests:
            scheduler.abort(None)
        if self._holds_requests or not scheduler.has_started_requests:
            return None
        job.drain = job.drain or Drain(scheduler, self._options.reload_hold_timeout)
        if not job.drain.advance():
            return job.drain
        self._finish_step()
        scheduler.retract_all()
        return None

    def _try_commit(self, job: UpdateJob) -> Exception | None:
        """Commit the job's staged weights. Return the error if the old ones stay."""
        assert job.future is not None
        self._finish_step()
        job.begin_phase("commit")
        staged = job.future.result()
        if self.scheduler.num_running:
            return NibbleflowError(PAUSED_IN_PLACE_ERROR.format(self.scheduler.num_running))
        try:
            self._commit(staged)
        except UndoFailedError:
            raise
        except Exception as error:
            return error
        if job.text:
            self._text = job.text
            self._log_warnings()
        self._serve_new_weights(staged, job)
        job.begin_phase("done")
        return None

    def _serve_new_weights(self, staged: Any, job: UpdateJob) -> None:
        """Discard all that the old weights computed, and announce the new version."""
        self.scheduler.reset_prefix_cache()
        self.scheduler.restart_retracted()
        version = job.weight_version or staged.identity
        self._announce_reload(staged, job.model_path, version)
        log.info("Serving %s, weight version %s", job.model_path, version)

    def _update_model_info(self, **changes: str) -> None:
        """Apply changes to `info`, and send it to the front process."""
        self.info: dict[str, Any] = self.info | changes
        self.scheduler.weight_version = self.info["weight_version"]
        self.scheduler.eos_token_ids = self._text.stop_token_ids
        self._report(ModelInfoUpdate(self.info, asdict(self._text.chat)))

    def _set_model_info(
        self, checkpoint: AnyCheckpoint, model_path: str, weight_version: str, engine_info: dict[str, Any]
    ) -> None:
        """Take `info`, which /get_model_info returns, from a whole checkpoint."""
        summary = checkpoint.summary
        self.info = {
            "model_path": model_path,
            "tokenizer_path": str(checkpoint.folder) if checkpoint.folder.exists() else model_path,
            "tokenizer_identity": self._text.tokenizer.identity,
            "is_generation": True,
            "weight_version": weight_version,
            "preferred_sampling_params": None,
            "model_type": summary.model_type,
            "architectures": [summary.name],
            "quantization": summary.format,
            "vocab_size": summary.vocab_size,
            "emulate_w4a4": self._options.emulate_w4a4,
            "tp_size": self._options.tp_size,
            "kv_cache_dtype": self._options.kv_cache_dtype,
            "enable_deterministic_inference": self._options.deterministic,
            "push": None,  # what a sender of tensors must know, if the engine takes them
            **engine_info,
        }
        self._update_model_info()
