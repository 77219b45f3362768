"""The built-in engine: schedules one step ahead of the device, and reloads weights in place."""

import logging
from collections.abc import Callable
from pathlib import Path

from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.engine.backends.start import resolve_options, start_backend
from nibbleflow.engine.core import EngineCore
from nibbleflow.engine.messages import GenerateRequest, WorkerMessage
from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.parallel.followers import Followers
from nibbleflow.engine.parallel.transaction import DistributedArena
from nibbleflow.engine.reload import ReloadRequest, open_update
from nibbleflow.engine.runner import RunningStep
from nibbleflow.engine.scheduler import Scheduler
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
        self.scheduler = Scheduler(self.backend.limits, not options.disable_radix_cache, report)
        self._announce(checkpoint, model_path or str(folder), weight_version or self.backend.weights_identity)

    def close(self) -> None:
        """Stop the other ranks. A worker need not call this, as its whole process group ends with it."""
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

    def _open_update(self, folder: Path, partial: bool) -> Checkpoint:
        return open_update(folder, partial, self.backend.arena, self._options)

    def _commit(self, staged: StagedWeights) -> None:
        self._weights.commit(staged, self.backend.runner.canary)

    def _announce_reload(self, staged: StagedWeights, request: ReloadRequest, version: str) -> None:
        if not staged.checkpoint.partial:
            self._announce(staged.checkpoint, request.model_path, version)
            return
        self._update_model_info(model_path=request.model_path, weight_version=version)

    def _announce(self, checkpoint: Checkpoint, model_path: str, weight_version: str) -> None:
        """Tell the front process about a whole checkpoint."""
        limits = self.backend.limits
        layout = self.backend.arena.live.layout
        engine_info = {
            "engine": "builtin",
            "context_length": limits.context_length,
            "max_running_requests": limits.max_running_requests,
            "chunked_prefill_size": limits.max_prefill_tokens,
            "max_total_tokens": (limits.num_pages - 1) * PAGE_SIZE,
            "weight_bytes": layout.size,
            "execution": self.backend.execution,
        }
        if layout.online_names:
            engine_info["quantization"] = NVFP4_ONLINE
        self._set_model_info(checkpoint, model_path, weight_version, engine_info)
