"""The engine core: handles messages, schedules one step ahead of the device, and commits reloads."""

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
    ModelInfoUpdate,
    WorkerMessage,
)
from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.parallel.followers import Followers
from nibbleflow.engine.parallel.transaction import DistributedArena
from nibbleflow.engine.reload import ChecksumJob, ReloadJob, ReloadRequest
from nibbleflow.engine.runner import RunningStep
from nibbleflow.engine.scheduler import Scheduler
from nibbleflow.engine.weights.arena import StagedWeights, UndoFailedError
from nibbleflow.errors import NibbleflowError
from nibbleflow.kernels.rope import PAGE_SIZE

log = logging.getLogger(__name__)
WARMUP_PROMPT_LENGTHS = (2, 24, 200, 1024)
PAUSED_IN_PLACE_ERROR = (
    "{} requests are paused in_place and hold KV from the old weights. "
    "Pause with mode retract or abort, continue first, or set abort_all_requests."
)


class EngineCore:
    """Drives the scheduler and the runner, and sends all results to `report`.

    Call `handle_message` and `step` from one thread. `on_rank_lost` is called from another, since that one
    may be waiting for the lost rank.
    """

    def __init__(
        self,
        folder: Path,
        options: EngineOptions,
        report: Callable[[WorkerMessage], None],
        model_path: str | None = None,
        weight_version: str | None = None,
        on_rank_lost: Callable[[str], None] = log.error,
    ) -> None:
        checkpoint = open_checkpoint(folder, options.model_overrides)
        self._options = resolve_options(checkpoint, options)
        self._report = report
        self._followers = Followers(on_rank_lost)
        self._tp_group = self._followers.start(folder, self._options)
        self.backend = start_backend(checkpoint, self._options, self._tp_group)
        self._weights = DistributedArena(self.backend.arena, self._followers)
        self._weights.require_same_weights(self.backend.weights_identity)
        self._overlap = self.backend.arena.live.buffer.is_cuda  # schedule a step while the last one runs
        self._running_step: RunningStep | None = None
        self._paused = False
        # Jobs run one at a time, so that none sees another's half-done work.
        self._jobs: deque[ReloadJob | ChecksumJob] = deque()
        self._background = ThreadPoolExecutor(1, "reload")
        self.backend.runner.canary()
        if self._overlap:
            self._warm_up()
        self.scheduler = Scheduler(self.backend.limits, not options.disable_radix_cache, report)
        self._chat = read_chat(folder)
        self._set_model_info(
            checkpoint, model_path or str(folder), weight_version or self.backend.weights_identity
        )

    @property
    def has_background_work(self) -> bool:
        return bool(self._jobs)

    @property
    def load(self) -> LoadReport:
        """The numbers of running and waiting requests, and the fraction of the KV cache in use."""
        scheduler = self.scheduler
        usable_pages = self.backend.limits.num_pages - 1  # without the scratch page
        cache_usage = 1 - scheduler.pool.num_available / usable_pages
        return LoadReport(scheduler.num_running, len(scheduler.waiting), cache_usage, self._paused)

    def close(self) -> None:
        """Stop the other ranks. A worker need not call this, as its whole process group ends with it."""
        self._followers.close()
        self._tp_group.destroy()

    def handle_message(self, message: GenerateRequest | Abort | Command) -> None:
        """Act on a message from the front process. Requests, reloads and checksums are only queued."""
        if isinstance(message, GenerateRequest):
            self.scheduler.add_request(message)
        elif isinstance(message, Abort):
            self.scheduler.abort(message.ids)
        elif message.name == "reload":
            self._jobs.append(ReloadJob(message.id, ReloadRequest(**message.arguments), self._options))
        elif message.name == "checksum":
            self._jobs.append(ChecksumJob(message.id))
        else:
            success, text = self._run_command(message.name, message.arguments)
            self._report(CommandReply(message.id, success, text))

    def step(self) -> bool:
        """Launch the next step and finish the one before it.

        Return False if there is nothing to do until a message arrives or a background job is ready.
        """
        if self._running_step and self._running_step.finished:  # scheduling first would delay its output
            return self._finish_step()
        draining = self._advance_jobs()
        batch = None
        if not self._paused:
            batch = self.scheduler.schedule(
                admit_new=not draining, step_running=self._running_step is not None
            )
        next_step = None
        if batch:
            with self.backend.arena.launch_lock:
                next_step = self.backend.runner.launch(batch)
        finished_previous = self._finish_step()
        self._running_step = next_step
        if not self._overlap:
            self._finish_step()
        return finished_previous or next_step is not None

    def _finish_step(self) -> bool:
        """Wait for the running step and report its output. Return whether there was one."""
        step = self._running_step
        if step is None:
            return False
        self._running_step = None
        sampled_ids, logprob_messages = step.wait()
        for message in logprob_messages:
            self._report(message)
        self.scheduler.update_from_output(step.sampling, sampled_ids)
        return True

    def _warm_up(self) -> None:
        """Compile the kernels that only prefill and sampling use, so that no request waits for a compiler."""
        limits = self.backend.limits
        scheduler = Scheduler(limits, enable_prefix_cache=False, report=lambda _: None)
        lengths = {min(length, limits.context_length - 2) for length in WARMUP_PROMPT_LENGTHS}
        for length in sorted(lengths):
            scheduler.add_request(
                GenerateRequest(
                    id=length, prompt=[0] * length, max_new_tokens=2, temperature=1.0, logprobs=True
                )
            )
            while batch := scheduler.schedule(admit_new=True, step_running=False):
                sampled_ids, _ = self.backend.runner.launch(batch).wait()
                scheduler.update_from_output(batch.sampling, sampled_ids)

    def _run_command(self, name: str, arguments: dict[str, Any]) -> tuple[bool, str]:
        """Run a command that finishes at once. Return whether it succeeded, and the reply's text."""
        scheduler = self.scheduler
        if name == "flush":
            # Requests that wait through a pause hold no pages, and trainers flush at just that moment.
            num_blocking = scheduler.num_running if self._paused else scheduler.num_unfinished
            if num_blocking:
                return False, f"Cache not flushed: {num_blocking} requests are running or waiting."
            scheduler.pool.reset_prefix_cache()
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

    def _advance_jobs(self) -> bool:
        """Start the first queued job, and reply to each job that is done.

        Return True while a staged reload waits for running requests to drain; new ones are then held back.
        """
        while self._jobs:
            job = self._jobs[0]
            if job.future is None:
                job.start(self._background, self._weights)
            if not (job.future and job.future.done()):
                return False
            reply = self._finish_reload(job) if isinstance(job, ReloadJob) else job.reply()
            if reply is None:
                return True
            reply.details["weight_version"] = self.scheduler.weight_version
            self._jobs.popleft()
            self._report(reply)
        return False

    def _finish_reload(self, job: ReloadJob) -> CommandReply | None:
        """Commit the job's weights, if staged. Return its reply, or None if requests must drain first."""
        assert job.future is not None
        error = job.future.exception()
        if error is None:
            if job.request.abort_all_requests:
                self.scheduler.abort(None)
            if self.scheduler.has_started_requests and not self._paused:
                return None
            self._finish_step()
            job.end_phase("drain")
            staged = job.future.result()
            try:
                if self.scheduler.num_running:
                    raise NibbleflowError(PAUSED_IN_PLACE_ERROR.format(self.scheduler.num_running))
                self._weights.commit(staged, self.backend.runner.canary)
            except UndoFailedError:
                raise
            except Exception as commit_error:
                error = commit_error
            else:
                self._chat = job.chat or self._chat
                self._serve_new_weights(staged, job.request)
                job.end_phase("commit")
        self._weights.release_staging()
        return job.reply(error)

    def _serve_new_weights(self, staged: StagedWeights, request: ReloadRequest) -> None:
        """Discard all that the old weights computed, and announce the new version."""
        self.scheduler.pool.reset_prefix_cache()
        self.scheduler.restart_retracted()
        version = request.weight_version or staged.identity
        if staged.checkpoint.partial:
            if staged.checkpoint.description.stop_token_ids:
                self.scheduler.eos_token_ids = staged.checkpoint.description.stop_token_ids
            self._update_model_info(model_path=request.model_path, weight_version=version)
        else:
            self._set_model_info(staged.checkpoint, request.model_path, version)
        log.info("Serving %s, weight version %s", request.model_path, version)

    def _update_model_info(self, **changes: str) -> None:
        """Apply changes to `info`, and send it to the front process."""
        self.info: dict[str, Any] = self.info | changes
        self.scheduler.weight_version = self.info["weight_version"]
        self._report(ModelInfoUpdate(self.info, asdict(self._chat)))

    def _set_model_info(self, checkpoint: Checkpoint, model_path: str, weight_version: str) -> None:
        """Take the end tokens and `info`, which /get_model_info returns, from a whole checkpoint."""
        description = checkpoint.description
        limits = self.backend.limits
        self.scheduler.eos_token_ids = description.stop_token_ids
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
            "context_length": limits.context_length,
            "max_running_requests": limits.max_running_requests,
            "chunked_prefill_size": limits.max_prefill_tokens,
            "max_total_tokens": (limits.num_pages - 1) * PAGE_SIZE,
            "weight_bytes": self.backend.arena.live.layout.size,
            "tokenizer_identity": self.backend.arena.fingerprint.tokenizer,
            "emulate_w4a4": self._options.emulate_w4a4,
            "tp_size": self._options.tp_size,
            "kv_cache_dtype": self._options.kv_cache_dtype,
            "enable_deterministic_inference": self._options.deterministic,
            "execution": self.backend.execution,
        }
        self._update_model_info()
