"""The decoder-only transformer that every model family is a variant of."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from nibbleflow.engine.layers.forward_batch import ForwardBatch
from nibbleflow.engine.parallel.group import TensorParallelGroup
from nibbleflow.engine.weights.layout import input_scale_name
from nibbleflow.engine.weights.sharding import ModelShard
from nibbleflow.formats.quantization import FP8, NVFP4
from nibbleflow.kernels.activation import gelu
from nibbleflow.kernels.fp4.input_rounding import W4A4Linear, round_inputs_to_fp8
from nibbleflow.kernels.gemm.linear import Linear
from nibbleflow.kernels.norm import combine_experts
from nibbleflow.kernels.rope import LayerCache, QkvEpilogue
from nibbleflow.kernels.suite import Kernels
from nibbleflow.models.architecture import Experts


class ModelResources(NamedTuple):
    """What a model is built from."""

    shard: ModelShard
    tensors: Mapping[str, torch.Tensor]  # views of the weight arena, by parameter name
    make_linear: Callable[[str], Linear]  # builds the backend's linear layer for a parameter name
    cos_sin_cache: torch.Tensor
    kernels: Kernels
    tp_group: TensorParallelGroup


class Norm:
    """A residual add fused with RMSNorm, or with LayerNorm if there is a bias."""

    def __init__(self, resources: ModelResources, name: str) -> None:
        self._add_norm = resources.kernels.add_norm
        self.weight = resources.tensors[name]
        self.bias = resources.tensors.get(f"{name}_bias")
        self.epsilon = resources.shard.model.residual_epsilon

    def forward(
        self, residual: torch.Tensor, hidden_states: torch.Tensor | None, topk_weights: torch.Tensor | None
    ) -> torch.Tensor:
        """Add `hidden_states` to `residual` in place, and return the normalized sum.

        With `topk_weights`, `hidden_states` has a row for each token and expert, which are combined first.
        """
        return self._add_norm(residual, hidden_states, topk_weights, self.weight, self.epsilon, self.bias)


class SelfAttention:
    """Self-attention over the paged KV cache, for this rank's heads."""

    def __init__(self, resources: ModelResources, layer_index: int) -> None:
        self.kernels = resources.kernels
        self.tp_group = resources.tp_group
        self.qkv_proj = _build_linear(resources, f"{layer_index}.qkv")
        self.o_proj = _build_linear(resources, f"{layer_index}.output")
        self.o_bias = resources.tensors.get(f"{layer_index}.output_bias")
        self.qkv_epilogue = QkvEpilogue(
            self.qkv_proj.relative_scales,
            resources.tensors.get(f"{layer_index}.qkv_bias"),
            resources.tensors.get(f"{layer_index}.qk_norm"),
            resources.shard.model.norm_epsilon,
            resources.cos_sin_cache,
        )

    def forward(
        self, hidden_states: torch.Tensor, forward_batch: ForwardBatch, kv_cache: LayerCache
    ) -> torch.Tensor:
        """Write the tokens' keys and values to the cache, attend, and return [num_tokens, hidden_size]."""
        qkv = self.qkv_proj.forward(hidden_states)
        queries = self.kernels.rope_and_store_kv(
            qkv, self.qkv_epilogue, forward_batch.positions, forward_batch.slot_mapping, kv_cache
        )
        output = self.o_proj.forward(forward_batch.attend(queries, kv_cache).flatten(1))
        return _add_bias(self.tp_group.all_reduce(output), self.o_bias)


class MLP:
    """A dense feed-forward block: gated with SiLU, or else with GELU and no gate."""

    def __init__(self, resources: ModelResources, layer_index: int) -> None:
        self.kernels = resources.kernels
        self.tp_group = resources.tp_group
        self.gated = resources.shard.model.gated
        self.gate_up_proj = _build_linear(resources, f"{layer_index}.gate_up")
        self.down_proj = _build_linear(resources, f"{layer_index}.down")
        self.gate_up_bias = resources.tensors.get(f"{layer_index}.gate_up_bias")
        self.down_bias = resources.tensors.get(f"{layer_index}.down_bias")

    def forward(self, hidden_states: torch.Tensor, forward_batch: ForwardBatch) -> tuple[torch.Tensor, None]:
        """Return [num_tokens, hidden_size], and None in the place of `MoE`'s top-k weights."""
        intermediate = _add_bias(self.gate_up_proj.forward(hidden_states), self.gate_up_bias)
        if self.gated:
            intermediate = self.kernels.silu_and_mul(intermediate, self.gate_up_proj.relative_scales, None)
        else:
            intermediate = gelu(intermediate)
        output = self.down_proj.forward(intermediate)
        return _add_bias(self.tp_group.all_reduce(output), self.down_bias), None


class MoE:
    """A mixture of experts. Each rank holds a shard of every expert."""

    def __init__(
        self, resources: ModelResources, layer_index: int, experts: Experts, router: torch.Tensor
    ) -> None:
        self.kernels = resources.kernels
        self.tp_group = resources.tp_group
        self.top_k = experts.per_token
        self.renormalize = experts.normalize
        self.router = router
        self.gate_up_proj = _build_linear(resources, f"{layer_index}.gate_up")
        self.down_proj = _build_linear(resources, f"{layer_index}.down")

    def forward(
        self, hidden_states: torch.Tensor, forward_batch: ForwardBatch
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return the experts' outputs, [num_tokens * top_k, hidden_size], and the top-k weights.

        The next norm combines them as it reads. With several ranks they are combined here, before the
        all-reduce, and the result is [num_tokens, hidden_size] and None.
        """
        router_logits = self.kernels.compute_logits(hidden_states, self.router)
        routing = self.kernels.route(
            router_logits, self.top_k, self.renormalize, forward_batch.num_actual_tokens
        )
        if forward_batch.routed_experts is not None:
            forward_batch.routed_experts.append(routing.experts)
        intermediate = self.gate_up_proj.forward_experts_silu(hidden_states, routing)
        if intermediate is None:  # there is no fused kernel for this case
            gate_up = self.gate_up_proj.forward_experts(hidden_states, routing)
            intermediate = self.kernels.silu_and_mul(
                gate_up, self.gate_up_proj.relative_scales, routing.experts
            )
        output = self.down_proj.forward_experts(intermediate, routing)
        if self.tp_group.world_size == 1:
            return output, routing.topk_weights
        return self.tp_group.all_reduce(combine_experts(output, routing.topk_weights)), None


class DecoderLayer:
    """Self-attention and then an MLP or a mixture of experts, each after its norm."""

    def __init__(self, resources: ModelResources, layer_index: int) -> None:
        self.experts = resources.shard.model.experts_in(layer_index)
        self.input_layernorm = Norm(resources, f"{layer_index}.attention_norm")
        self.post_attention_layernorm = Norm(resources, f"{layer_index}.mlp_norm")
        self.self_attn = SelfAttention(resources, layer_index)
        router = resources.tensors.get(f"{layer_index}.router")
        self._weight_dtypes = tuple(
            (name.partition(".")[2], tensor.dtype)
            for name, tensor in resources.tensors.items()
            if name.startswith(f"{layer_index}.")
        )
        self.mlp: MLP | MoE
        if self.experts is None or router is None:
            self.mlp = MLP(resources, layer_index)
        else:
            self.mlp = MoE(resources, layer_index, self.experts, router)

    @property
    def kernel_key(self) -> tuple[object, ...]:
        """A key that is equal for layers that launch the same kernels."""
        return self.experts, self._weight_dtypes

    def forward(
        self,
        residual: torch.Tensor,
        hidden_states: torch.Tensor | None,
        topk_weights: torch.Tensor | None,
        forward_batch: ForwardBatch,
        kv_cache: LayerCache,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return the MLP's output and top-k weights, which the next norm adds to the residual.

        `hidden_states` and `topk_weights` are those of the layer before, and None for the first layer.
        `residual` is updated in place.
        """
        hidden_states = self.input_layernorm.forward(residual, hidden_states, topk_weights)
        hidden_states = self.self_attn.forward(hidden_states, forward_batch, kv_cache)
        hidden_states = self.post_attention_layernorm.forward(residual, hidden_states, None)
        return self.mlp.forward(hidden_states, forward_batch)


class Decoder:
    """One rank's shard of a causal language model: the embedding, the layers, a norm and the LM head."""

    def __init__(self, resources: ModelResources) -> None:
        self.kernels = resources.kernels
        self.tp_group = resources.tp_group
        self.architecture = resources.shard.whole
        self.vocab_shard_size = resources.shard.vocabulary.size
        self.embedding = resources.tensors["embedding"]
        self.position_embedding = resources.tensors.get("positions")
        self.norm = Norm(resources, "norm")
        self.lm_head = resources.tensors["embedding" if self.architecture.tied_head else "head"]
        self.layers = [DecoderLayer(resources, index) for index in range(self.architecture.layers)]

    def forward(self, forward_batch: ForwardBatch, kv_caches: Sequence[LayerCache]) -> torch.Tensor:
        """Return the hidden states after the final norm, [num_tokens, hidden_size]."""
        residual = self._embed(forward_batch.input_ids, forward_batch.positions)
        hidden_states = None
        topk_weights = None
        for layer, kv_cache in zip(self.layers, kv_caches, strict=True):
            hidden_states, topk_weights = layer.forward(
                residual, hidden_states, topk_weights, forward_batch, kv_cache
            )
        return self.norm.forward(residual, hidden_states, topk_weights)

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        """Return fp32 logits, [rows, vocab_size], gathered from all ranks."""
        logits = self.kernels.compute_logits(hidden_states, self.lm_head)
        if self.tp_group.world_size > 1:
            logits = torch.cat(self.tp_group.all_gather(logits), dim=1)
            logits = logits[:, : self.architecture.vocab_size].contiguous()  # without the shards' padding
        if self.architecture.logits_scaling != 1:
            logits.div_(self.architecture.logits_scaling)
        return logits

    def warmup_model(self) -> "Decoder":
        """Return a copy with one layer for each `kernel_key`, which is enough to compile every kernel."""
        model = copy.copy(self)
        model.layers = list({layer.kernel_key: layer for layer in self.layers}.values())
        return model

    def _embed(self, input_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Look up the embeddings. With several ranks, each contributes its shard of the vocabulary."""
        if self.tp_group.world_size == 1:
            embeddings = self.embedding.index_select(0, input_ids)
        else:
            local_ids = input_ids - self.tp_group.rank * self.vocab_shard_size
            clamped_ids = local_ids.clamp(0, self.vocab_shard_size - 1)
            embeddings = self.embedding.index_select(0, clamped_ids)
            embeddings = embeddings.where((clamped_ids == local_ids)[:, None], 0)
            embeddings = self.tp_group.all_reduce(embeddings)
        if self.architecture.embedding_gain != 1:
            embeddings *= self.architecture.embedding_gain
        if self.position_embedding is not None:
            embeddings.add_(self.position_embedding.index_select(0, positions))
        return embeddings


def _build_linear(resources: ModelResources, name: str) -> Linear:
    """Build a linear layer. The arena holds activation scales only where 4-bit activations are emulated."""
    linear = resources.make_linear(name)
    for kind, round_inputs in ((NVFP4, resources.kernels.round_inputs), (FP8, round_inputs_to_fp8)):
        if (input_scales := resources.tensors.get(input_scale_name(name, kind))) is not None:
            return W4A4Linear(linear, input_scales, round_inputs)
    return linear


def _add_bias(output: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return output if bias is None else output.add_(bias)
