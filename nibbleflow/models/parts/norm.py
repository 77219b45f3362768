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

    def parameters(self, site: Site, name: str) -> Iterator[Parameter]:
        yield site.vector(name, {self.module: site.hidden_size})
        if self.is_layer_norm:
            yield site.vector(f"{name}_bias", {self.module: site.hidden_size}, "bias")
