"""Runs cohorts through transformers' model, and samples as the built-in engine does."""

from collections.abc import Callable
from pathlib import Path

import torch
import transformers

from nibbleflow.checkpoint.pretrained.folder import PretrainedCheckpoint, open_pretrained
from nibbleflow.engine.core import EngineCore
from nibbleflow.engine.messages import Abort, Command, CommandReply, GenerateRequest, WorkerMessage
from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.reference.limits import fit_limits
from nibbleflow.engine.reference.scheduler import CohortScheduler, Pass
from nibbleflow.engine.reference.self_test import find_abilities
from nibbleflow.engine.reference.weights import LoadedWeights, ReferenceWeights
from nibbleflow.engine.sampler import Sampler
from nibbleflow.errors import UnsupportedError, UsageError
from nibbleflow.kernels.suite import Kernels

PARTIAL_REFUSED = "The reference engine does not support partial updates. Send a whole checkpoint."


class ReferenceEngine(EngineCore):
    """An engine for any causal language model, on a CPU or any CUDA card. The device must be chosen."""

    scheduler: CohortScheduler
    _weights: ReferenceWeights

    def __init__(
        self,
        folder: Path,
        options: EngineOptions,
        report: Callable[[WorkerMessage], None],
        model_path: str | None = None,
        weight_version: str | None = None,
    ) -> None:
        checkpoint = open_pretrained(folder, options.model_overrides)
        super().__init__(checkpoint, options, report)
        model_context = checkpoint.summary.context_length
        if (options.context_length or 0) > model_context:
            raise UsageError(f"--context-length is {options.context_length}; the model has {model_context}.")
        self._device = torch.device(options.device)
        self._dtype = _prepare_device(options)
        self._weights = ReferenceWeights(checkpoint, self._device, self._dtype, options.emulate_w4a4)
        model = self._weights.live.model
        model.canary()
        self._abilities = find_abilities(model, may_batch=not options.deterministic)
        limits = fit_limits(model, self._abilities, options, model_context, self._weights.size)
        self.scheduler = CohortScheduler(
            limits, self._abilities, not options.disable_radix_cache, options.deterministic, report
        )
        # The model applies its own head, with any cap or scale, so the sampler is handed logits.
        self._sampler = Sampler(lambda logits: logits, Kernels(), self._device, limits.max_running_requests)
        self._announce(model_path or str(folder), weight_version or self._weights.live.identity)

    def handle_message(self, message: GenerateRequest | Abort | Command) -> None:
        """Refuse a partial update before anything is fetched, and act on any other message."""
        if isinstance(message, Command) and message.name == "reload" and message.arguments.get("partial"):
            details = {"restart_needed": False, "weight_version": self.scheduler.weight_version}
            self._report(CommandReply(message.id, False, PARTIAL_REFUSED, details))
        else:
            super().handle_message(message)

    def step(self) -> bool:
        """Run one pass of one cohort. Return False if there is none to run."""
        draining = self._advance_jobs()
        planned = None if self._paused else self.scheduler.schedule(admit_new=not draining)
        if planned is None:
            return False
        try:
            with self._weights.pass_lock:
                self._run(planned)
        except torch.OutOfMemoryError:
            self.scheduler.recover_from_out_of_memory(planned.cohort)
        return True

    def close(self) -> None:
        """Stop the background thread."""
        self._background.shutdown(cancel_futures=True)

    def _run(self, planned: Pass) -> None:
        """Run a pass, and report its log-probabilities and tokens."""
        model = self._weights.live.model
        cohort = planned.cohort
        if cohort.cache_rows is not None:
            model.select_rows(cohort.cache, cohort.cache_rows)
            cohort.cache_rows = None
        logits, cache = model.forward(
            planned.token_ids, planned.num_logits, planned.start, cohort.cache, self._abilities.caches
        )
        with self.scheduler.completing(planned, cache) as (sampling, prompt_logprobs):
            sampled_ids, logprobs = self._sampler.forward(
                sampling, prompt_logprobs, logits.flatten(0, 1), decode_only=False
            )
        if self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        messages = [pending.to_message() for pending in logprobs]
        self.scheduler.finish_step(sampling, sampled_ids.numpy(), messages)

    def _finish_step(self) -> bool:
        return False  # a step has finished when it returns

    def _open_update(self, folder: Path, partial: bool) -> PretrainedCheckpoint:
        return self._weights.open(folder, self._options.model_overrides)

    def _commit(self, staged: LoadedWeights) -> None:
        self._weights.commit(staged)

    def _announce_reload(self, staged: LoadedWeights, model_path: str, version: str) -> None:
        self._announce(model_path, version)

    def _announce(self, model_path: str, weight_version: str) -> None:
        """Tell the front process about the live weights."""
        checkpoint, _, model = self._weights.live
        limits = self.scheduler.limits
        weights = "bf16" if self._dtype == torch.bfloat16 else "fp32"
        if checkpoint.summary.quantization:
            weights = f"{checkpoint.summary.format.removeprefix('W4A16_')}, dequantized to {weights}"
        engine_info = {
            "engine": "reference",
            "context_length": limits.context_length,
            "max_running_requests": limits.max_running_requests,
            "chunked_prefill_size": limits.max_prefill_tokens,
            "max_total_tokens": limits.max_total_tokens,
            "weight_bytes": self._weights.size,
            "execution": {
                "device": torch.cuda.get_device_name() if self._device.type == "cuda" else "cpu",
                "weights": weights,
                "products": f"transformers {transformers.__version__}",
                "attention": model.config._attn_implementation,
                "batching": str(self._abilities),
                "cuda_graphs": [],
                "staging": "device" if self._device.type == "cuda" else "host",
            },
        }
        self._set_model_info(checkpoint, model_path, weight_version, engine_info)


def _prepare_device(options: EngineOptions) -> torch.dtype:
    """Set the device up, and return the type to compute in."""
    if options.device == "cpu":
        return torch.float32
    # cuDNN's attention builds a plan for every new length, which makes generation several times slower.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cudnn.allow_tf32 = False  # convolutions in float32 must be exact for the self-test
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    if options.kv_cache_dtype == "bf16":
        raise UnsupportedError(
            f"--kv-cache-dtype bf16 is not supported: {torch.cuda.get_device_name()} lacks bf16."
        )
    return torch.float32
