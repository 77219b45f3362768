"""Rotary position embeddings."""

import math

from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt

PROPORTIONAL = "proportional"  # pairs a whole head's halves, but turns only the first pairs


class Rope(BaseModel, frozen=True):
    """The parameters of rotary position embeddings, under their names in config.json."""

    rope_type: str = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: PositiveFloat = 10_000.0
    partial_rotary_factor: float = 1.0
    factor: PositiveFloat = 1.0
    original_max_position_embeddings: PositiveInt | None = None
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    attention_factor: PositiveFloat | None = None
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True

    def magnitude(self, weight: float) -> float:
        """Return the factor by which YaRN makes up for a longer context, given an `mscale` weight."""
        return 1 + 0.1 * weight * math.log(max(self.factor, 1))
