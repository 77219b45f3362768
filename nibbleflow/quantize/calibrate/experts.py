"""Calibrates a layer's stacked experts, each on its own tokens, and computes their output."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import checkpoint

from nibbleflow.checkpoint.pretrained.skeleton import is_transposed
from nibbleflow.quantize.calibrate.balance import probe_factors, smoothing_factors
from nibbleflow.quantize.layer_quantizer import LayerQuantizer
from nibbleflow.quantize.selection import Target, expert_projections
from nibbleflow.quantize.statistics import InputChunk, InputStatistics

CHUNK_TOKENS = {"cpu": 2048, "cuda": 8192}  # a GPU is held back by the number of launches
EXPERT_BATCH_BYTES = 512 << 20  # of the experts that are solved together, counting weights and Hessians
MIN_EXPERT_TOKENS = {"max": 0, "search": 256, "gptq": 1024}  # by recipe; unrouted tokens fill the gap
UNROUTED_IMPORTANCE = 0.25  # of a token that calibrates an expert though it was not routed there
SMOOTHING_TOKENS = 1024  # for each expert
Operands = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, ...]]
Transform = Callable[[torch.Tensor], torch.Tensor]


class RoutedTokens(NamedTuple):
    """What a layer hands its experts."""

    hidden_states: torch.Tensor  # [tokens, hidden], or [paths, tokens, hidden] once batches are joined
    topk_ids: torch.Tensor  # [tokens, k]
    topk_weights: torch.Tensor


class ExpertTokens(NamedTuple):
    """The tokens that calibrate one expert."""

    indices: torch.Tensor  # [tokens], the routed ones first
    num_routed: int
    topk_weights: torch.Tensor  # [num_routed]
    importance: torch.Tensor  # [tokens]


class StackedExperts:
    """One layer's experts. Their matrices stay in 16 bits, and a few experts at a time are widened."""

    def __init__(
        self, module: Any, stacks: list[torch.Tensor], targets: list[Target], router: torch.Tensor | None
    ) -> None:
        """`stacks` are its two projections, `targets` both or neither, and `router` is [experts, hidden]."""
        self._module = module
        self._up, self._down = [stack.mT if is_transposed(module) else stack for stack in stacks]
        self._up_target = targets[0] if targets else None
        self.down_target = targets[1] if targets else None
        self._router = router
        self.input_factors = torch.ones(self._up.shape[2], device=self._up.device)  # folded in by smoothing
        self._smooths_activations = False
        # Llama 4 hands every expert every token, already multiplied by its weight or by zero.
        self._takes_all_tokens = not hasattr(module, "has_gate")

    def read_call(self, *args: Any, **kwargs: Any) -> RoutedTokens:
        """Read the arguments of the module's forward."""
        arguments = inspect.signature(type(self._module).forward).bind(self._module, *args, **kwargs)
        _, hidden_states, *routing = arguments.arguments.values()
        if not self._takes_all_tokens:
            return RoutedTokens(hidden_states, *routing[:2])
        by_expert = hidden_states.view(len(self._up), -1, hidden_states.shape[-1])
        topk_ids = by_expert.abs().amax(dim=2).argmax(dim=0)[:, None]
        return RoutedTokens(
            by_expert.sum(dim=0), topk_ids, torch.ones_like(topk_ids, dtype=hidden_states.dtype)
        )

    def as_returned(self, output: torch.Tensor) -> torch.Tensor:
        """Shape an output [tokens, hidden] as the module's forward returns it."""
        if not self._takes_all_tokens:
            return output
        return torch.cat([output, output.new_zeros((len(self._up) - 1) * len(output), output.shape[1])])

    def stand_in(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Return the first expert's output, times a number that changes with each token's routing."""
        hidden_states, topk_ids, topk_weights = self.read_call(*args, **kwargs)
        routing = (topk_weights * (1 + topk_ids / len(self._up))).sum(dim=1, keepdim=True)
        activations = self._activate(0, self._up_weights(0), hidden_states[None])
        output = self._project_down(0, self._down[0].float(), activations)[0]
        return self.as_returned(output * routing)

    def column_squares(self) -> torch.Tensor:
        """Sum the squares in each column of all experts' first matrices."""
        return torch.stack([chunk.float().square().sum(dim=(0, 1)) for chunk in self._up.split(8)]).sum(dim=0)

    def enable_smoothing(self, hidden_states: torch.Tensor) -> bool:
        """Have each expert's activations smoothed if that keeps its function, and say whether it does."""
        width = self._down.shape[2]
        inputs = hidden_states.reshape(1, -1, hidden_states.shape[-1])[:, :SMOOTHING_TOKENS]
        # Experts that are written as one stack share a scale, which must be known before the first is solved.
        is_one_stack = self.down_target is not None and self.down_target.stack_name is not None
        if is_one_stack or inputs.shape[2] != len(self.input_factors):
            return False
        weight = self._up_weights(0)
        expected = self._activate(0, weight, inputs)
        factors = probe_factors(width, inputs.device)
        weight[-width:] /= factors[:, None]
        error = (self._activate(0, weight, inputs) * factors - expected).norm()
        self._smooths_activations = bool(error <= 1e-4 * expected.norm())
        return self._smooths_activations

    def forward(
        self, tokens: RoutedTokens, operands: Operands = lambda *unchanged: unchanged
    ) -> torch.Tensor:
        """Compute the output [tokens, hidden]. `operands` may change each GEMM's inputs and weight."""

        def run_expert(expert: int, inputs: torch.Tensor) -> torch.Tensor:
            inputs, weight = operands(inputs, self._up_weights(expert))
            activations = self._activate(expert, weight, inputs[None])[0]
            activations, weight = operands(activations, self._down[expert].float())
            return self._project_down(expert, weight, activations[None])[0]

        output = tokens.hidden_states.new_zeros(len(tokens.hidden_states), self._down.shape[1])
        for expert in range(len(self._up)):
            indices, places = (tokens.topk_ids == expert).nonzero(as_tuple=True)
            if len(indices):
                # A backward pass would otherwise keep every expert in float32.
                expert_output = checkpoint(
                    run_expert, expert, tokens.hidden_states[indices], use_reentrant=False
                )
                output = output.index_add(
                    0, indices, expert_output * tokens.topk_weights[indices, places, None]
                )
        return output

    def no_tokens(self, num_paths: int) -> RoutedTokens:
        """Return the call of a layer that no calibration token reached."""
        hidden_states = torch.zeros(num_paths, 0, self._up.shape[2], device=self._up.device)
        topk_weights = hidden_states.new_zeros(0, 1)
        return RoutedTokens(hidden_states, topk_weights.long(), topk_weights)

    def calibrate(
        self, tokens: RoutedTokens, importance: torch.Tensor, quantizer: LayerQuantizer
    ) -> torch.Tensor:
        """Quantize the experts, and return their output [paths, tokens, hidden], by path 0's routing."""
        experts = self._tokens_by_expert(tokens, importance, MIN_EXPERT_TOKENS[quantizer.recipe.name])
        output = tokens.hidden_states.new_zeros(*tokens.hidden_states.shape[:2], self._down.shape[1])
        _, rows, columns = self._up.shape
        batch_size = max(1, _expert_batch_bytes(output.device) // (4 * columns * (rows + columns)))
        for first in range(0, len(experts), batch_size):
            self._calibrate_batch(
                first, experts[first : first + batch_size], tokens.hidden_states, quantizer, output
            )
        return output

    def _calibrate_batch(
        self,
        first: int,
        experts: list[ExpertTokens],
        hidden_states: torch.Tensor,
        quantizer: LayerQuantizer,
        output: torch.Tensor,
    ) -> None:
        """Quantize consecutive experts, and add their outputs to `output`."""

        def quantize(
            target: Target | None, weights: torch.Tensor, transforms: list[Transform]
        ) -> torch.Tensor:
            """Return the weights [experts, paths, rows, columns] that each path goes on with."""
            dequantized = weights
            if target:
                statistics = [InputStatistics(weight, quantizer.is_sequential) for weight in weights]
                for entry, expert, transform in zip(statistics, experts, transforms, strict=True):
                    for indices, importance in _chunks(expert.indices, expert.importance):
                        entry.add(InputChunk(transform(hidden_states[:, indices]), importance))
                token_counts = [expert.num_routed for expert in experts]
                shared_amax = self._amax(target) if target.stack_name else None
                dequantized = quantizer.quantize(
                    target, weights, statistics, token_counts, first, shared_amax
                )
            return torch.stack([weights, dequantized], dim=1) if len(hidden_states) == 2 else weights[:, None]

        up = self._up_weights(slice(first, first + len(experts)))
        down = self._down[first : first + len(experts)].to(torch.float32, copy=True).contiguous()
        if self._smooths_activations:
            self._smooth(first, experts, hidden_states, up, down)
        up_weights = quantize(self._up_target, up, [lambda inputs: inputs] * len(experts))
        # The activations are computed again for each use, because they are too wide to keep.
        activations: list[Transform] = [
            partial(self._activate, first + index, weight) for index, weight in enumerate(up_weights)
        ]
        down_weights = quantize(self.down_target, down, activations)
        for index, (expert, activate, weight) in enumerate(
            zip(experts, activations, down_weights, strict=True)
        ):
            for indices, topk_weights in _chunks(expert.indices[: expert.num_routed], expert.topk_weights):
                expert_output = self._project_down(first + index, weight, activate(hidden_states[:, indices]))
                output.index_add_(1, indices, expert_output * topk_weights[:, None])

    def _smooth(
        self,
        first: int,
        experts: list[ExpertTokens],
        hidden_states: torch.Tensor,
        up: torch.Tensor,
        down: torch.Tensor,
    ) -> None:
        """Move size from each expert's activations into the columns of `down`, changing both weights."""
        input_squares = []
        for index, expert in enumerate(experts):
            inputs = hidden_states[:1, expert.indices[:SMOOTHING_TOKENS]]
            activations = self._activate(first + index, up[index], inputs)[0]
            input_squares.append(expert.importance[:SMOOTHING_TOKENS] @ activations.square())
        factors = smoothing_factors(torch.stack(input_squares), down.square().sum(dim=1))
        up[:, -down.shape[2] :] /= factors[:, :, None]
        down *= factors[:, None]

    def _up_weights(self, experts: int | slice) -> torch.Tensor:
        """Return a float32 copy of some experts' first matrices."""
        return (self._up[experts] * self.input_factors).contiguous()

    def _amax(self, target: Target) -> torch.Tensor:
        """Return the largest magnitude in a projection of all experts."""
        if target is self.down_target:
            return self._down.abs().amax().float()
        return (self._up.abs().amax(dim=(0, 1)) * self.input_factors).amax()

    def _activate(self, expert: int, weight: torch.Tensor, hidden_states: torch.Tensor) -> torch.Tensor:
        """Apply an expert's first GEMM and the module's activation, giving [paths, tokens, width]."""
        module = self._module
        projected = hidden_states @ weight.mT
        if getattr(module, "has_bias", False):
            projected += getattr(module, f"{expert_projections(module)[0]}_bias")[expert]
        if self._takes_all_tokens:
            gate, up = projected.chunk(2, dim=-1)
            return module.act_fn(gate) * up
        activate = module._apply_gate if module.has_gate else module.act_fn
        return activate(projected.flatten(0, 1)).unflatten(0, projected.shape[:2])

    def _project_down(self, expert: int, weight: torch.Tensor, activations: torch.Tensor) -> torch.Tensor:
        module = self._module
        output = activations @ weight.mT
        if getattr(module, "has_bias", False):
            output += module.down_proj_bias[expert]
        if getattr(module, "has_post_expert_norm", False):
            rows = output.flatten(0, 1)
            expert_ids = torch.full((len(rows),), expert, device=rows.device)
            output = module._apply_post_expert_norm(rows, expert_ids).view_as(output)
        return output

    def _tokens_by_expert(
        self, tokens: RoutedTokens, importance: torch.Tensor, min_tokens: int
    ) -> list[ExpertTokens]:
        """List each expert's tokens. One that is routed few is also calibrated on its nearest misses."""
        hidden_states = tokens.hidden_states[0]
        topk_weights = tokens.topk_weights.float()
        zeros = hidden_states.new_zeros(len(hidden_states), len(self._up))
        routing_weights = zeros.scatter_add(1, tokens.topk_ids, topk_weights)
        is_routed = zeros.scatter(1, tokens.topk_ids, 1)
        closeness = zeros if self._router is None else (hidden_states @ self._router.T).softmax(dim=1)
        ranked_indices = (closeness + 2 * is_routed).T.argsort(dim=1, descending=True, stable=True)
        unrouted_gain = UNROUTED_IMPORTANCE * topk_weights.amin(dim=1, keepdim=True).square()
        expert_importance = routing_weights.square().where(is_routed > 0, unrouted_gain) * importance[:, None]
        ranked_weights = routing_weights.T.gather(1, ranked_indices)
        ranked_importance = expert_importance.T.gather(1, ranked_indices)
        experts = []
        for expert, num_routed in enumerate(is_routed.sum(dim=0).int().tolist()):
            used = (expert, slice(max(num_routed, min_tokens)))
            routed_weights = ranked_weights[expert, :num_routed]
            experts.append(
                ExpertTokens(ranked_indices[used], num_routed, routed_weights, ranked_importance[used])
            )
        return experts


def _expert_batch_bytes(device: torch.device) -> int:
    """Size a batch by the GPU's total memory and not its free memory, so a rerun gives the same bytes."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // 64
    return EXPERT_BATCH_BYTES


def _chunks(*tensors: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    """Yield the same chunk of tokens from each tensor."""
    size = CHUNK_TOKENS[tensors[0].device.type]
    for start in range(0, len(tensors[0]), size):
        yield [tensor[start : start + size] for tensor in tensors]
