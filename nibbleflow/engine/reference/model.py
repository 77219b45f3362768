"""Calls transformers' model in one way, whatever its family."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from nibbleflow.checkpoint.pretrained.skeleton import Model
from nibbleflow.engine.reference.cache import Cache, make_growable
from nibbleflow.engine.reference.w4a4 import InputRounding
from nibbleflow.errors import NibbleflowError
from nibbleflow.kernels.gemm.linear import compute_logits
from nibbleflow.kernels.upload import IntArray

CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")


class ReferenceModel:
    """A loaded model. All rows of a pass are at the same positions, so none is ever padded or masked."""

    def __init__(self, module: Model, device: torch.device) -> None:
        self.module = module
        self.device = device
        self.config = module.config.get_text_config()
        self.input_rounding: InputRounding | None = None
        self._arguments = inspect.signature(module.forward).parameters
        self._cache_argument = next((name for name in CACHE_ARGUMENTS if name in self._arguments), "cache")
        if getattr(self.config, "attn_logit_softcapping", None):  # SDPA would leave the cap out
            module.set_attn_implementation("eager")
        head = module.get_output_embeddings()
        # On a CPU, torch has no GEMM from bf16 to float32.
        if type(head) is torch.nn.Linear and (device.type == "cuda" or head.weight.dtype == torch.float32):
            head.forward = partial(_float32_head, head.weight, head.bias)  # type: ignore[method-assign]

    @property
    def rope_switch(self) -> int | None:
        """The length beyond which LongRoPE turns every token, the earlier ones too, by other frequencies."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        for parameters in (rope, *rope.values()):
            if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
                return int(parameters["original_max_position_embeddings"])
        return None

    def forward(
        self,
        token_ids: IntArray,
        num_logits: int,
        start: int = 0,
        cache: Cache = None,
        use_cache: bool = True,
    ) -> tuple[torch.Tensor, Cache]:
        """Run tokens [rows, width] that follow the `start` tokens in `cache`.

        Return the last logits [rows, num_logits, vocabulary] in float32, and the cache.
        """
        rows, width = token_ids.shape
        arguments: dict[str, Any] = {"use_cache": use_cache}
        if "logits_to_keep" in self._arguments:
            arguments["logits_to_keep"] = num_logits
        if start:
            if cache is None:
                raise NibbleflowError("the model returned no cache")
            make_growable(cache)
            arguments[self._cache_argument] = cache
            if "position_ids" in self._arguments:
                positions = torch.arange(start, start + width, device=self.device)
                arguments["position_ids"] = positions.repeat(rows, 1)
        input_ids = torch.tensor(token_ids, dtype=torch.int64, device=self.device)
        with torch.no_grad(), self.input_rounding or nullcontext():
            output = self.module(input_ids=input_ids, return_dict=True, **arguments)
        logits = output.logits[:, -num_logits:, : self.config.vocab_size].float()
        return logits, getattr(output, self._cache_argument, None)

    @contextmanager
    def without_rounding(self) -> Iterator[None]:
        """Leave out W4A4 emulation for a while."""
        rounding = self.input_rounding
        self.input_rounding = None
        try:
            yield
        finally:
            self.input_rounding = rounding

    def select_rows(self, cache: Cache, rows: IntArray) -> None:
        """Keep these rows of a cache, in place. A row may be named several times."""
        cache.reorder_cache(torch.tensor(rows, dtype=torch.int64, device=self.device))

    def canary(self) -> None:
        """Run a few tokens. Raise NibbleflowError if a logit is not finite, or a rounding was missed."""
        logits, _ = self.forward(np.arange(4)[None], num_logits=4, use_cache=False)
        if not logits.isfinite().all():
            raise NibbleflowError("These weights give logits that are NaN or infinite.")
        if self.input_rounding:
            self.input_rounding.require_experts_seen()


def _float32_head(weight: torch.Tensor, bias: torch.Tensor | None, inputs: torch.Tensor) -> torch.Tensor:
    """Apply the head without rounding its logits to bf16, which would put log-probabilities off by 0.06."""
    logits = compute_logits(inputs.reshape(-1, inputs.shape[-1]), weight).view(*inputs.shape[:-1], -1)
    return logits if bias is None else logits + bias
