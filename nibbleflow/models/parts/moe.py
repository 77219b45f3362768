"""The mixture of experts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from nibbleflow.models.parameters import Parameter, Site
from nibbleflow.models.parts.mlp import MLP, Activation

SHARED_PREFIX = "shared_"  # of the shared expert's parameters


@dataclass(frozen=True)
class GroupedRouting:
    """DeepSeek's routing, which limits a token to its best groups of experts.

    With a bias on the choice the scores are sigmoids, as in V3. Without one they are a softmax, as in V2.
    """

    num_groups: int
    top_groups: int
    routed_scaling: float  # the factor on the top-k weights
    bias_suffix: str | None = "e_score_correction_bias"


@dataclass(frozen=True)
class MoE:
    """Experts, of which a router chooses some for each token. Each rank holds a shard of every expert."""

    num_experts: int
    top_k: int
    expert_width: int
    normalize: bool  # whether a token's top-k weights are scaled to sum to one
    activation: Activation = "silu"
    routing: GroupedRouting | None = None  # without it, the best of a softmax are taken
    shared: MLP | None = None  # an expert that every token uses; its module lies within the layer
    has_shared_gate: bool = False  # whether a sigmoid of its own weights the shared expert
    module: str = "mlp"
    router_module: str = "gate"
    expert_modules: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    def validate(self) -> None:
        """Raise ValueError for sizes that no model can have."""
        if self.top_k > self.num_experts:
            raise ValueError("num_experts_per_tok exceeds the number of experts")
        if not self.top_k:
            raise ValueError("num_experts_per_tok must be positive")
        if self.routing:
            group_size, remainder = divmod(self.num_experts, self.routing.num_groups)
            if remainder:
                raise ValueError("n_group must divide the experts into equal groups")
            if self.routing.bias_suffix and group_size < 2:  # a group's score is then that of its best two
                raise ValueError("n_group must leave two or more experts in each group")
            if not self.top_k <= self.routing.top_groups * group_size <= self.num_experts:
                raise ValueError("topk_group must be at most n_group, and leave num_experts_per_tok experts")

    def parameters(self, layer: Site) -> Iterator[Parameter]:
        site = layer.within(self.module)
        yield replace(site.vector("router", {self.router_module: self.num_experts}), columns=site.hidden_size)
        if self.routing and self.routing.bias_suffix:
            bias = site.vector(
                "router_bias", {self.router_module: self.num_experts}, self.routing.bias_suffix
            )
            yield replace(bias, is_float32=True)  # its differences are finer than bf16's steps
        gate, up, down = self.expert_modules
        expert = MLP(self.expert_width, module="experts.{}", gate_up_modules=(gate, up), down_module=down)
        yield from expert.parameters(replace(site, experts=self.num_experts))
        if self.shared:
            yield from self.shared.parameters(replace(layer, name=layer.name + SHARED_PREFIX))
        if self.has_shared_gate:
            yield replace(site.vector("shared_router", {"shared_expert_gate": 1}), columns=site.hidden_size)
