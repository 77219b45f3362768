"""Gemma 4's feed-forward part, in which an MLP and a mixture of experts run side by side."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from nibbleflow.models.parameters import Parameter, Site
from nibbleflow.models.parts.mlp import MLP
from nibbleflow.models.parts.moe import MoE

DENSE_PREFIX = "dense_"  # of the MLP's parameters
NORM_MODULES = {
    "dense_post_norm": "post_feedforward_layernorm_1",
    "experts_norm": "pre_feedforward_layernorm_2",
    "experts_post_norm": "post_feedforward_layernorm_2",
}


@dataclass(frozen=True)
class ParallelFFN:
    """Two branches whose outputs are normalized and added.

    The MLP follows the layer's norm. The experts and their router each have a norm of their own.
    """

    dense: MLP
    experts: MoE
    norm_epsilon: float

    def validate(self) -> None:
        """Raise ValueError for sizes that no model can have."""
        self.experts.validate()

    def parameters(self, layer: Site) -> Iterator[Parameter]:
        yield from self.dense.parameters(replace(layer, name=layer.name + DENSE_PREFIX))
        yield from self.experts.parameters(layer)
        yield layer.vector("router_norm", {"router": layer.hidden_size}, "scale")
        yield layer.vector("expert_scales", {"router": self.experts.num_experts}, "per_expert_scale")
        for name, module in NORM_MODULES.items():
            yield layer.vector(name, {module: layer.hidden_size})
