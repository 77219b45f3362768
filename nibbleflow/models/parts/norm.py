"""The norms of the residual stream."""

from collections.abc import Iterator
from dataclasses import dataclass

from nibbleflow.models.parameters import Parameter, Site


@dataclass(frozen=True)
class Norm:
    """RMSNorm, or LayerNorm with its bias."""

    module: str
    norm_epsilon: float
    is_layer_norm: bool = False
    is_zero_centred: bool = False  # whether it multiplies by one plus its weight

    def parameters(self, site: Site, name: str) -> Iterator[Parameter]:
        yield site.norm(name, {self.module: site.hidden_size}, self.is_zero_centred)
        if self.is_layer_norm:
            yield site.vector(f"{name}_bias", {self.module: site.hidden_size}, "bias")
