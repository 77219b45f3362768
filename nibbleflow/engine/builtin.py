"""The built-in engine: schedules one step ahead of the device, and reloads weights in place."""

import logging
from collections.abc import Callable
from pathlib import Path

from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.engine.backends.start import resolve_options, start_backend
from nibbleflow.engine.core import EngineCore
from nibbleflow.engine.memory.shared import gpu_uuid
from nibbleflow.engine.messages import (
    Abort,
    Command,
    CommandReply,
    GenerateRequest,
    LoadReport,
    WorkerMessage,
)
from nibbleflow.engine.occupation import ReleaseJob, ResumeJob
from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.parallel.followers import Followers
from nibbleflow.engine.parallel.transaction import DistributedArena
from nibbleflow.engine.push import PUSH_ENDED, PushJob
from nibbleflow.engine.reload import open_update
from nibbleflow.engine.runner import RunningStep
from nibbleflow.engine.scheduler import Scheduler
from nibbleflow.engine.speculation.ngram import NgramDrafter
from nibbleflow.engine.speculation.scheduler import SpeculativeScheduler
from nibbleflow.engine.state_scheduler import StateScheduler
from nibbleflow.engine.weights.arena import StagedWeights
from nibbleflow.formats.quantization import NVFP4_ONLINE
from nibbleflow.kernels.rope import PAGE_SIZE

log = logging.getLogger(__name__)
WARMUP_PROMPT_LENGTHS = (2, 24, 200, 1024)


class BuiltinEngine(EngineCore):
    """Drives the paged scheduler and the runner.

    `on_rank_lost` is called from another thread, since the one that steps may be waiting for the lost rank.
    """

    scheduler: Scheduler
    _weights: DistributedArena

    def __init__(
        self,
        checkpoint: Checkpoint,
        options: EngineOptions,
        report: Callable[[WorkerMessage], None],
        model_path: str | None = None,
        weight_version: str | None = None,
        on_rank_lost: Callable[[str], None] = log.error,
    ) -> None:
        folder = checkpoint.folder
        super().__init__(checkpoint, resolve_options(checkpoint, options), report)
        self._released: set[str] = set()  # the tags of memory that some rank may lack
        self._followers = Followers(on_rank_lost)
        self._tp_group = self._followers.start(folder, self._options)
        self.backend = start_backend(checkpoint, self._options, self._tp_group)
        self._weights = DistributedArena(self.backend.arena, self._followers)
        self._weights.require_same_weights(self.backend.weights_identity)
        self._overlap = self.backend.arena.live.buffer.is_cuda  # schedule a step while the last one runs
        self._running_step: RunningStep | None = None
        self.backend.runner.canary()
        if self._overlap:
            self._warm_up()
        self.scheduler = self._make_scheduler(not options.disable_radix_cache, report)
        self._announce(checkpoint, model_path or str(folder), weight_version or self.backend.weights_identity)

    @property
    def _holds_requests(self) -> bool:
        return self._paused or bool(self._released) or not self.backend.arena.has_weights

    @property
    def load(self) -> LoadReport:
        """The load, and what the engine lacks after a release of memory."""
        load = super().load
        load.released_memory = sorted(self._released)
        load.has_weights = self.backend.arena.has_weights
        return load

    def handle_message(self, message: GenerateRequest | Abort | Command) -> None:
        """Queue pushes and changes of memory, which only this engine has, and act on any other message."""
        match message:
            case Command(command_id, "push", {"kind": kind}):
                self._jobs.append(
                    PushJob(command_id, kind, self.info["model_path"], self._weights, self._report)
                )
            case Command(command_id, "push_step", {"push": push_id}):
                if isinstance(job := self._find_job(push_id), PushJob):
                    job.add_step(message)
                else:
                    self._report(CommandReply(command_id, False, PUSH_ENDED))
            case Command(command_id, "release_memory", {"tags": tags}):
                self._jobs.append(ReleaseJob(command_id, tags, self._weights, self._released, self._flush))
            case Command(command_id, "resume_memory", {"tags": tags}):
                self._jobs.append(ResumeJob(command_id, tags, self._weights, self._released))
            case _:
                super().handle_message(message)

    def close(self) -> None:
        """Stop the other ranks. A worker need not call this, as its whole process group ends with it."""
        for job in self._jobs:
            job.cancel()
        self._followers.close()
        self._tp_group.destroy()

    def step(self) -> bool:
        """Launch the next step and finish the one before it.

        Return False if there is nothing to do until a message arrives or a background job is ready.
        """
        if self._running_step and self._running_step.finished:  # scheduling first would delay its output
            return self._finish_step()
        draining = self._advance_jobs()
        batch = None
        if not self._holds_requests:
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
        self.scheduler.finish_step(step.sampling, *step.wait())
        return True

    def _make_scheduler(
        self, enable_prefix_cache: bool, report: Callable[[WorkerMessage], None]
    ) -> Scheduler:
        """Build the scheduler that the model and the options call for."""
        limits = self.backend.limits
        runner = self.backend.runner
        read_experts = runner.routed_experts.read if runner.routed_experts else None
        if max_drafts := self._options.max_drafts:
            drafter = runner.mtp or NgramDrafter()
            return SpeculativeScheduler(
                limits, enable_prefix_cache, report, read_experts, drafter=drafter, max_drafts=max_drafts
            )
        scheduler_class = StateScheduler if limits.num_states else Scheduler
        return scheduler_class(limits, enable_prefix_cache, report, read_experts)

    def _warm_up(self) -> None:
        """Compile the kernels that only prefill and sampling use, so that no request waits for a compiler."""
        limits = self.backend.limits
        scheduler = self._make_scheduler(enable_prefix_cache=False, report=lambda _: None)
        lengths = {min(length, limits.context_length - 2) for length in WARMUP_PROMPT_LENGTHS}
        for length in sorted(lengths):
            scheduler.add_request(
                GenerateRequest(
                    id=length, prompt=[0] * length, max_new_tokens=2, temperature=1.0, logprobs=True
                )
            )
            while batch := scheduler.schedule(admit_new=True, step_running=False):
                scheduler.finish_step(batch.sampling, *self.backend.runner.launch(batch).wait())
        # Later steps divide the block that the largest logits leave cached. A growing batch would otherwise
        # leave a larger block behind at every step, and so fill the card.
        self.backend.runner.compute_blank_logits(limits.max_sampled_rows)

    def _open_update(self, folder: Path, partial: bool) -> Checkpoint:
        return open_update(folder, partial, self.backend.arena, self._options)

    def _commit(self, staged: StagedWeights) -> None:
        self._weights.commit(staged, self.backend.runner.canary)

    def _announce_reload(self, staged: StagedWeights, model_path: str, version: str) -> None:
        if staged.checkpoint and not staged.checkpoint.partial:
            self._announce(staged.checkpoint, model_path, version)
            return
        self._update_model_info(model_path=model_path, weight_version=version)

    def _announce(self, checkpoint: Checkpoint, model_path: str, weight_version: str) -> None:
        """Tell the front process about a whole checkpoint."""
        limits = self.backend.limits
        layout = self.backend.arena.live.layout
        device = self.backend.arena.device
        is_on_one_card = self._options.tp_size == 1 or self._options.share_gpu
        engine_info = {
            "engine": "builtin",
            "context_length": limits.context_length,
            "max_running_requests": limits.max_running_requests,
            "chunked_prefill_size": limits.max_prefill_tokens,
            "max_total_tokens": (limits.num_pages - 1) * PAGE_SIZE,
            "weight_bytes": layout.size,
            "execution": self.backend.execution,
            "push": {
                "num_parameters": self._weights.receiver.num_weights,
                "shared_gpu": gpu_uuid(device) if device.type == "cuda" and is_on_one_card else None,
            },
        }
        if record := self.backend.runner.routed_experts:
            engine_info["routed_experts_shape"] = record.row_shape
        if layout.online_names:
            engine_info["quantization"] = NVFP4_ONLINE
        self._set_model_info(checkpoint, model_path, weight_version, engine_info)
