"""Calibrates one of transformers' decoder layers, quantizing each GEMM once all tokens have reached it.

Keeping a wide activation of every token would take too much memory. So the layer is run again for each stage:
every batch runs until it reaches something that is not quantized yet, and its statistics are kept instead.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from nibbleflow.quantize.calibrate.batches import Batch
from nibbleflow.quantize.calibrate.experts import RoutedTokens, StackedExperts
from nibbleflow.quantize.calibrate.paused_forward import LayerCall
from nibbleflow.quantize.calibrate.residual_probe import ResidualProbe, StopLayer, before_post_norm
from nibbleflow.quantize.layer_quantizer import LayerQuantizer
from nibbleflow.quantize.selection import Target
from nibbleflow.quantize.statistics import InputChunk, InputStatistics

EPSILON = 1e-6


@dataclass(eq=False)
class DenseGemm:
    """A target's linear modules, and the weights that each path runs them on."""

    target: Target
    modules: list[Any]
    weights: list[list[torch.Tensor]] = field(default_factory=list)  # by path and module, once quantized
    statistics: InputStatistics | None = None
    num_tokens: int = 0

    def fused_weight(self) -> torch.Tensor:
        """Stack the modules' rows, giving [rows, columns]."""
        transposed = self.target.layout.transposed
        return torch.cat([module.weight.T if transposed else module.weight for module in self.modules])


@dataclass
class LayerRun:
    """What was observed while one batch ran through the layer on one path."""

    batch: Batch
    batch_index: int
    path: int
    inputs: dict[DenseGemm, torch.Tensor] = field(default_factory=dict)  # [tokens, columns]
    residual: torch.Tensor | None = None  # that the last of those GEMMs adds to
    post_norm_gain: torch.Tensor | None = None  # [rows], if an RMSNorm lies between the two
    routed: tuple[StackedExperts, RoutedTokens] | None = None
    output: Any = None  # if it ran to the end


class LayerCalibration:
    """Takes the calibration batches through a loaded layer.

    Path 0 runs on the 16-bit weights. GPTQ adds a second path, which runs on the quantized ones.
    """

    def __init__(
        self,
        layer: torch.nn.Module,
        gemms: list[DenseGemm],
        experts: dict[Any, StackedExperts],
        quantizer: LayerQuantizer,
    ) -> None:
        """`experts` has the layer's stacked experts by their modules."""
        self._layer = layer
        self._gemms = gemms
        self._pending = list(gemms)
        self._experts = experts
        self._expert_outputs: dict[StackedExperts, list[torch.Tensor]] = {}  # for each batch
        self._quantizer = quantizer
        self._first_gemm: DenseGemm | None = None
        self._norms: list[Any] = [m for m in layer.modules() if type(m).__name__.endswith("RMSNorm")]

    def run(self, batches: list[Batch], calls: list[list[LayerCall]]) -> list[list[Any]]:
        """Quantize the layer, and return its outputs. They and `calls` go by batch and then by path."""
        for gemm in self._gemms:
            for module in gemm.modules:
                module.forward = partial(self._forward_linear, gemm, module)
        for module, experts in self._experts.items():
            module.forward = partial(self._forward_experts, experts)
        for norm in self._norms:
            norm.forward = partial(self._forward_norm, norm)
        try:
            importance = [
                token_importance(batch, paths[0]) for batch, paths in zip(batches, calls, strict=True)
            ]
            outputs = None
            while outputs is None:
                outputs = self._run_stage(batches, calls, importance)
        finally:
            linears = [module for gemm in self._gemms for module in gemm.modules]
            for module in [*linears, *self._experts, *self._norms]:
                del module.forward
        self._quantize_unreached()
        return outputs

    def _run_stage(
        self, batches: list[Batch], calls: list[list[LayerCall]], importance: list[torch.Tensor]
    ) -> list[list[Any]] | None:
        """Run every batch as far as it can go, and quantize what was reached. Return any complete outputs."""
        outputs = []
        routed: list[list[tuple[StackedExperts, RoutedTokens]]] = []
        for index, (batch, paths) in enumerate(zip(batches, calls, strict=True)):
            runs = [self._run_layer(LayerRun(batch, index, path), call) for path, call in enumerate(paths)]
            self._add_statistics(runs, paths[0], importance[index])
            outputs.append([run.output for run in runs])
            routed.append([run.routed for run in runs if run.routed])
        for gemm in [gemm for gemm in self._pending if gemm.statistics]:
            self._quantize_dense(gemm)
        if any(routed):
            self._quantize_experts(routed, torch.cat(importance))
        return None if any(output is None for paths in outputs for output in paths) else outputs

    def _run_layer(self, run: LayerRun, call: LayerCall) -> LayerRun:
        self._run = run
        for gemm in self._gemms:
            for module, weight in zip(
                gemm.modules, gemm.weights[run.path] if gemm.weights else (), strict=False
            ):
                module.weight.data = weight
        try:
            output = call.run(self._layer)
        except StopLayer as stop:
            run.residual = None if stop.residual is None else run.batch.real_rows(stop.residual)
        else:
            if not (self._quantizer.is_sequential and run.inputs):  # or the output holds a probe
                run.output = output
        return run

    def _forward_linear(self, gemm: DenseGemm, module: Any, inputs: torch.Tensor) -> torch.Tensor:
        run = self._run
        if self._quantizer.is_sequential and run.inputs:
            raise StopLayer
        if gemm in self._pending and gemm not in run.inputs and inputs.numel():
            run.inputs[gemm] = run.batch.real_rows(inputs)
            if self._quantizer.is_sequential:  # what follows must see this GEMM quantized
                if len(gemm.modules) > 1:
                    raise StopLayer
                return ResidualProbe.for_output(inputs, gemm.target.layout.rows)
        return type(module).forward(module, inputs)

    def _forward_norm(self, norm: Any, *args: Any, **kwargs: Any) -> Any:
        """Let a probe through one post-norm, and note what that multiplies each channel by."""
        run = self._run
        probe = args[0] if len(args) == 1 and not kwargs else None
        if not isinstance(probe, ResidualProbe) or probe.gain != 1 or run.post_norm_gain is not None:
            return type(norm).forward(norm, *args, **kwargs)
        ones = torch.ones(1, 1, probe.shape[-1], device=probe.device)
        run.post_norm_gain = type(norm).forward(norm, ones).flatten()
        return probe

    def _forward_experts(self, experts: StackedExperts, *args: Any, **kwargs: Any) -> torch.Tensor:
        run = self._run
        if experts in self._expert_outputs:
            real_output = self._expert_outputs[experts][run.batch_index][run.path]
            output = real_output.new_zeros(run.batch.input_ids.numel(), real_output.shape[1])
            return experts.as_returned(output.index_copy_(0, run.batch.real_tokens, real_output))
        if not (self._quantizer.is_sequential and run.inputs):
            run.routed = experts, RoutedTokens(*map(run.batch.real_rows, experts.read_call(*args, **kwargs)))
        raise StopLayer

    def _add_statistics(self, runs: list[LayerRun], call: LayerCall, importance: torch.Tensor) -> None:
        reference = runs[0]
        quantized = runs[-1]
        for gemm, inputs in quantized.inputs.items():
            # Experts that are modules of their own may get other tokens on each path.
            is_paired = gemm in reference.inputs and reference.inputs[gemm].shape == inputs.shape
            paths = torch.stack([run.inputs[gemm] if is_paired else inputs for run in runs])
            residual_error = None
            if is_paired and reference.residual is not None and quantized.residual is not None:
                residual_error = reference.residual - quantized.residual
                if reference.post_norm_gain is not None:
                    outputs = paths[0] @ gemm.fused_weight().T
                    residual_error = before_post_norm(residual_error, outputs, reference.post_norm_gain)
            self._first_gemm = self._first_gemm or gemm
            # Behind a pre-norm, the errors of queries and keys do not scale with the residual.
            is_normed = gemm is self._first_gemm and not _is_residual(paths[0], reference.batch, call)
            is_uniform = is_normed or len(inputs) != len(importance)
            gemm.statistics = gemm.statistics or InputStatistics(
                gemm.fused_weight(), self._quantizer.is_sequential
            )
            gemm.statistics.add(
                InputChunk(paths, inputs.new_ones(len(inputs)) if is_uniform else importance, residual_error)
            )
            gemm.num_tokens += len(inputs)

    def _quantize_dense(self, gemm: DenseGemm) -> None:
        weight = gemm.fused_weight()
        statistics = gemm.statistics or InputStatistics(weight, self._quantizer.is_sequential)
        dequantized = self._quantizer.quantize(gemm.target, weight[None], [statistics], [gemm.num_tokens])[0]
        gemm.statistics = None
        self._pending.remove(gemm)
        if self._quantizer.is_sequential:
            parts = [dequantized[rows] for _, rows in gemm.target.layout.part_rows()]
            quantized = [part.T if gemm.target.layout.transposed else part for part in parts]
            gemm.weights = [[module.weight.data for module in gemm.modules], quantized]

    def _quantize_experts(
        self, routed: list[list[tuple[StackedExperts, RoutedTokens]]], importance: torch.Tensor
    ) -> None:
        """Join the batches, since an expert's tokens in any one of them are few."""
        experts = routed[0][0][0]
        hidden_states = torch.cat(
            [torch.stack([tokens.hidden_states for _, tokens in paths]) for paths in routed], dim=1
        )
        reference = [paths[0][1] for paths in routed]
        topk_ids = torch.cat([tokens.topk_ids for tokens in reference])
        topk_weights = torch.cat([tokens.topk_weights for tokens in reference])
        batch_sizes = [len(tokens.topk_ids) for tokens in reference]
        del reference
        routed.clear()
        output = experts.calibrate(
            RoutedTokens(hidden_states, topk_ids, topk_weights), importance, self._quantizer
        )
        self._expert_outputs[experts] = list(output.split(batch_sizes, dim=1))

    def _quantize_unreached(self) -> None:
        for gemm in list(self._pending):
            self._quantize_dense(gemm)
        for experts in self._experts.values():
            if experts not in self._expert_outputs:
                tokens = experts.no_tokens(1)
                experts.calibrate(tokens, tokens.topk_weights[:, 0], self._quantizer)


def _is_residual(inputs: torch.Tensor, batch: Batch, call: LayerCall) -> bool:
    """Say whether a GEMM reads the layer's input as it is, with no norm in between, as OLMo 2's do."""
    residual = batch.by_token(call.hidden_states)
    return residual is not None and torch.equal(inputs, residual)


def token_importance(batch: Batch, call: LayerCall) -> torch.Tensor:
    """Weight each token by its residual's inverse mean square, because the next norm divides by that."""
    residual = batch.by_token(call.hidden_states)
    if residual is None:
        return torch.ones(len(batch.real_tokens), device=batch.real_tokens.device)
    return 1 / (residual.square().mean(dim=1) + EPSILON)
