"""The mixture of experts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from nibbleflow.models.parameters import Parameter, Site
from nibbleflow.models.parts.mlp import MLP


@dataclass(frozen=True)
class MoE:
    """Experts, of which a router chooses some for each token. Each rank holds a shard of every expert."""

    num_experts: int
    top_k: int
    expert_width: int
    normalize: bool  # whether a token's top-k weights are scaled to sum to one
    module: str = "mlp"
    router_module: str = "gate"
    expert_modules: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    def validate(self) -> None:
        """Raise ValueError for sizes that no model can have."""
        if self.top_k > self.num_experts:
            raise ValueError("num_experts_per_tok exceeds the number of experts")

    def parameters(self, layer: Site) -> Iterator[Parameter]:
        site = layer.within(self.module)
        yield replace(site.vector("router", {self.router_module: self.num_experts}), columns=site.hidden_size)
        gate, up, down = self.expert_modules
        expert = MLP(self.expert_width, module="experts.{}", gate_up_modules=(gate, up), down_module=down)
        yield from expert.parameters(replace(site, experts=self.num_experts))
