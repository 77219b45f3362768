"""The dense feed-forward block."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from nibbleflow.models.parameters import Parameter, Site
from nibbleflow.models.sharding import MLP_WIDTH_MULTIPLE, Slices

Activation = Literal["silu", "gelu"]  # the latter is the tanh approximation


@dataclass(frozen=True)
class MLP:
    """A gated activation, such as SwiGLU, or else GELU without a gate. Ranks divide its width."""

    width: int
    is_gated: bool = True
    activation: Activation = "silu"  # of the gate
    has_bias: bool = False
    module: str = "mlp"
    gate_up_modules: tuple[str, ...] = ("gate_proj", "up_proj")  # or one, which has both if it is gated
    down_module: str = "down_proj"

    def validate(self) -> None:
        """Do nothing, since any width will do."""

    def parameters(self, parent: Site) -> Iterator[Parameter]:
        site = parent.within(self.module)
        share = site.rank.partition(self.width, MLP_WIDTH_MULTIPLE)
        is_fused = self.is_gated and len(self.gate_up_modules) == 1
        rows: Slices = (share, share.scaled(1, offset=self.width)) if is_fused else (share,)
        yield from site.column_parallel("gate_up", dict.fromkeys(self.gate_up_modules, rows), self.has_bias)
        yield from site.row_parallel("down", self.down_module, share, self.has_bias)
