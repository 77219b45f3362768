"""Runs the calibration tokens through one decoder layer, quantizing each linear layer as they reach it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple, Protocol

import torch
from torch.nn import functional

from nibbleflow.engine.layers.rotary import cos_sin_cache
from nibbleflow.kernels.activation import gelu, silu_and_mul
from nibbleflow.kernels.norm import add_norm
from nibbleflow.models.architecture import Architecture
from nibbleflow.quantize.statistics import InputChunk

CHUNK_TOKENS = 2048
EXPERT_BATCH_BYTES = 512 << 20  # of the experts that are solved together, counting weights and Hessians
UNROUTED_IMPORTANCE = 0.25  # of a token that calibrates an expert though it was not routed there
InputLoader = Callable[[], Iterator[InputChunk]]


class QuantizeWeights(Protocol):
    """The callback that quantizes a linear layer when the forward pass reaches it."""

    def __call__(
        self,
        name: str,
        first_expert: int,
        weights: torch.Tensor,
        input_loaders: Sequence[InputLoader],
        token_counts: Sequence[int],
    ) -> torch.Tensor:
        """Quantize `weights` [experts, rows, columns], and return them dequantized."""


class ExpertTokens(NamedTuple):
    """The tokens that calibrate one expert. A dense layer is one expert that is routed every token."""

    indices: torch.Tensor  # [tokens], the routed ones first
    num_routed: int
    topk_weights: torch.Tensor  # [num_routed]
    importance: torch.Tensor  # [tokens]


class LayerForward:
    """The calibration forward pass of one decoder layer.

    `residuals` [paths, tokens, hidden] is updated in place. Path 0 runs on the 16-bit weights. GPTQ adds a
    second path, which runs on the quantized weights.
    """

    def __init__(
        self,
        model: Architecture,
        layer_index: int,
        tensors: Mapping[str, torch.Tensor],
        residuals: torch.Tensor,
        quantize_weights: QuantizeWeights,
    ) -> None:
        self._model = model
        self._layer_index = layer_index
        self._tensors = tensors
        self._residuals = residuals
        self._quantize_weights = quantize_weights
        self._epsilon = model.residual_epsilon
        self._all_indices = torch.arange(residuals.shape[1], device=residuals.device)

    def attention(self, seq_lens: list[int]) -> None:
        """Quantize the attention block's projections, and add its output to the residuals."""
        hidden_states = self._norm("attention_norm")
        num_paths, num_tokens, _ = hidden_states.shape
        uniform_importance = torch.ones_like(hidden_states[0, :, 0])
        qkv_weight = self._quantize_dense("qkv", hidden_states, uniform_importance, None)
        cos_sin = cos_sin_cache(self._model, max(seq_lens, default=1)).to(hidden_states.device)
        query_size = self._model.heads * self._model.head_dim
        attention_output = hidden_states.new_empty(num_paths, num_tokens, query_size)
        for span, seq_len in _equal_length_batches(seq_lens):
            qkv = hidden_states[:, span] @ qkv_weight.mT + self._bias("qkv_bias")
            qkv = qkv.view(-1, seq_len, qkv_weight.shape[1])
            attention_output[:, span] = self._attend(qkv, cos_sin).reshape(num_paths, -1, query_size)
        output_weight = self._quantize_dense(
            "output", attention_output, self._token_importance(), self._residual_error()
        )
        self._residuals.baddbmm_(attention_output, output_weight.mT).add_(self._bias("output_bias"))

    def feed_forward(self, min_expert_tokens: int) -> None:
        """Quantize the MLP or the experts, and add their output to the residuals.

        An expert that is routed fewer than `min_expert_tokens` is also calibrated on its nearest misses.
        """
        hidden_states = self._norm("mlp_norm")
        experts = self._route(hidden_states[0], min_expert_tokens)
        # Several experts add to one token, so none of them is asked to make up for its residual's error.
        residual_error = self._residual_error() if len(experts) == 1 else None
        _, rows, columns = self._tensors["gate_up"].shape
        bytes_per_expert = 4 * columns * (rows + columns)
        batch_size = max(1, _expert_batch_bytes(hidden_states.device) // bytes_per_expert)
        for first_expert in range(0, len(experts), batch_size):
            batch = experts[first_expert : first_expert + batch_size]
            self._forward_experts(first_expert, batch, hidden_states, residual_error)
        if self._model.mlp_bias:
            self._residuals += self._bias("down_bias")

    def _forward_experts(
        self,
        first_expert: int,
        experts: list[ExpertTokens],
        hidden_states: torch.Tensor,
        residual_error: torch.Tensor | None,
    ) -> None:
        """Quantize a batch of consecutive experts, and add their outputs to the residuals."""
        gate_up_inputs = [partial(_input_chunks, hidden_states, expert, None, None) for expert in experts]
        gate_up_weights = self._quantize_experts("gate_up", first_expert, experts, gate_up_inputs)
        gate_up_forwards = [partial(self._gate_up_forward, weight) for weight in gate_up_weights]
        down_inputs = [
            partial(_input_chunks, hidden_states, expert, gate_up_forward, residual_error)
            for expert, gate_up_forward in zip(experts, gate_up_forwards, strict=True)
        ]
        down_weights = self._quantize_experts("down", first_expert, experts, down_inputs)
        for expert, gate_up_forward, down_weight in zip(experts, gate_up_forwards, down_weights, strict=True):
            for indices, topk_weights in _chunks(expert.indices[: expert.num_routed], expert.topk_weights):
                expert_output = gate_up_forward(hidden_states[:, indices]) @ down_weight.mT
                self._residuals[:, indices] += expert_output * topk_weights[:, None]

    def _gate_up_forward(self, weight: torch.Tensor, hidden_states: torch.Tensor) -> torch.Tensor:
        """Apply the MLP's first GEMM and its activation function, giving [paths, tokens, intermediate]."""
        if not self._model.gated:
            return gelu(hidden_states @ weight.mT + self._bias("gate_up_bias"))
        gate_up = (hidden_states @ weight.mT).flatten(0, 1)
        return silu_and_mul(gate_up, None, None).unflatten(0, hidden_states.shape[:2])

    def _route(self, hidden_states: torch.Tensor, min_expert_tokens: int) -> list[ExpertTokens]:
        """List each expert's calibration tokens, from the 16-bit path's `hidden_states` [tokens, hidden]."""
        importance = self._token_importance()
        moe = self._model.experts_in(self._layer_index)
        if not moe:
            unit_weights = torch.ones_like(importance)
            return [ExpertTokens(self._all_indices, len(hidden_states), unit_weights, importance)]
        router_probs = (hidden_states @ self._tensors["router"][0].float().T).softmax(dim=1)
        topk_weights, topk_ids = router_probs.topk(moe.per_token, dim=1)
        if moe.normalize:
            topk_weights = topk_weights / topk_weights.sum(dim=1, keepdim=True)
        routing_weights = torch.zeros_like(router_probs).scatter_(1, topk_ids, topk_weights)
        is_routed = torch.zeros_like(router_probs).scatter_(1, topk_ids, torch.ones_like(topk_weights))
        # For each expert, its routed tokens come first, and then the others by falling probability.
        ranked_indices = (router_probs + is_routed).T.argsort(dim=1, descending=True, stable=True)
        unrouted_gain = UNROUTED_IMPORTANCE * topk_weights[:, -1:].square()
        expert_importance = routing_weights.square().where(is_routed > 0, unrouted_gain) * importance[:, None]
        experts = []
        for expert_id, num_routed in enumerate(is_routed.sum(dim=0).int().tolist()):
            indices = ranked_indices[expert_id, : max(num_routed, min_expert_tokens)]
            routed_weights = routing_weights[indices[:num_routed], expert_id]
            experts.append(
                ExpertTokens(indices, num_routed, routed_weights, expert_importance[indices, expert_id])
            )
        return experts

    def _quantize_dense(
        self, name: str, inputs: torch.Tensor, importance: torch.Tensor, residual_error: torch.Tensor | None
    ) -> torch.Tensor:
        """Quantize a linear layer that sees every token, and return its weight [paths, rows, columns]."""
        all_tokens = ExpertTokens(self._all_indices, len(importance), importance, importance)
        input_loader = partial(_input_chunks, inputs, all_tokens, None, residual_error)
        return self._quantize_experts(name, 0, [all_tokens], [input_loader])[0]

    def _quantize_experts(
        self, name: str, first_expert: int, experts: list[ExpertTokens], input_loaders: Sequence[InputLoader]
    ) -> torch.Tensor:
        """Quantize one linear layer of each expert, and return weights [experts, paths, rows, columns]."""
        weights = self._tensors[name][first_expert : first_expert + len(experts)].float()
        token_counts = [expert.num_routed for expert in experts]
        dequantized = self._quantize_weights(name, first_expert, weights, input_loaders, token_counts)
        if len(self._residuals) == 1:
            return weights[:, None]
        return torch.stack([weights, dequantized], dim=1)

    def _residual_error(self) -> torch.Tensor:
        """Return what the quantized path's residual [tokens, hidden] lacks of the 16-bit path's."""
        return self._residuals[0] - self._residuals[-1]

    def _token_importance(self) -> torch.Tensor:
        """Weight each token by its residual's inverse mean square, because the next norm divides by that."""
        return 1 / (self._residuals[0].square().mean(dim=1) + self._epsilon)

    def _norm(self, name: str) -> torch.Tensor:
        bias = self._tensors[f"{name}_bias"][0].float() if self._model.layer_norm else None
        return add_norm(self._residuals, None, None, self._tensors[name][0].float(), self._epsilon, bias)

    def _bias(self, name: str) -> torch.Tensor | float:
        return self._tensors[name][0].float() if name in self._tensors else 0.0

    def _attend(self, qkv: torch.Tensor, cos_sin: torch.Tensor) -> torch.Tensor:
        """Run causal attention on `qkv` [sequences, seq_len, qkv_size], with QK-norm and RoPE."""
        model = self._model
        cos, sin = cos_sin[: qkv.shape[1]].chunk(2, dim=1)
        heads = qkv.unflatten(2, (-1, model.head_dim)).transpose(1, 2)
        query, key, value = heads.split([model.heads, model.kv_heads, model.kv_heads], dim=1)
        if model.qk_norm:
            query_gain, key_gain = self._tensors["qk_norm"].view(2, -1)
            query = functional.rms_norm(query, query_gain.shape, query_gain.float(), model.norm_epsilon)
            key = functional.rms_norm(key, key_gain.shape, key_gain.float(), model.norm_epsilon)
        query = _apply_rope(query, cos, sin)
        key = _apply_rope(key, cos, sin)
        output = functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=model.attention_scale, enable_gqa=True
        )
        return output.transpose(1, 2).flatten(2)


def _apply_rope(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    low, high = heads.chunk(2, dim=3)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=3)


def _expert_batch_bytes(device: torch.device) -> int:
    """Size a batch by the GPU's total memory and not its free memory, so a rerun gives the same bytes."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // 64
    return EXPERT_BATCH_BYTES


def _equal_length_batches(seq_lens: list[int]) -> Iterator[tuple[slice, int]]:
    """Group neighbouring sequences of one length, and yield each batch's span of tokens and that length."""
    start = 0
    for seq_len, run in groupby(seq_lens):
        num_seqs = len(list(run))
        batch_size = max(1, CHUNK_TOKENS // seq_len)
        for first_seq in range(0, num_seqs, batch_size):
            end = start + min(batch_size, num_seqs - first_seq) * seq_len
            yield slice(start, end), seq_len
            start = end


def _chunks(*tensors: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    """Yield the same chunk of tokens from each tensor."""
    for start in range(0, len(tensors[0]), CHUNK_TOKENS):
        yield [tensor[start : start + CHUNK_TOKENS] for tensor in tensors]


def _input_chunks(
    hidden_states: torch.Tensor,
    expert: ExpertTokens,
    transform: Callable[[torch.Tensor], torch.Tensor] | None,
    residual_error: torch.Tensor | None,
) -> Iterator[InputChunk]:
    """Yield an expert's calibration inputs, after `transform` if there is one.

    The transformed inputs are computed again for each use, because they are too wide to keep.
    """
    for indices, importance in _chunks(expert.indices, expert.importance):
        inputs = hidden_states[:, indices]
        if transform is not None:
            inputs = transform(inputs)
        yield InputChunk(inputs, importance, None if residual_error is None else residual_error[indices])
