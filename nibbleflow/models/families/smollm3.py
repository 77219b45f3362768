"""SmolLM3: Llama, in which every fourth layer has no RoPE."""

from typing import Any

from pydantic import BaseModel, PositiveInt

from nibbleflow.models.architecture import (
    Architecture,
    Family,
)
from nibbleflow.models.families.llama import SLIDING_ATTENTION, layers_of_type, llama, read_window

DEFAULTS = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32_768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}


class _Config(BaseModel):
    no_rope_layers: list[bool] | None = None  # despite its name, true for a layer that has RoPE
    no_rope_layer_interval: PositiveInt = 4
    use_sliding_window: bool = False
    layer_types: list[str] | None = None


def smollm3(config: dict[str, Any]) -> Architecture:
    """Read a SmolLM3 configuration."""
    model = llama(DEFAULTS | config)
    parsed = _Config.model_validate(config)
    numbers = range(1, len(model.layers) + 1)
    has_rope = parsed.no_rope_layers or [number % parsed.no_rope_layer_interval != 0 for number in numbers]
    if len(has_rope) < len(model.layers):
        raise ValueError("no_rope_layers must have an entry for every layer")
    without_rope = {index for index in range(len(model.layers)) if not has_rope[index]}
    if parsed.layer_types is None:
        sliding = without_rope if parsed.use_sliding_window else set()
    else:
        sliding = layers_of_type(SLIDING_ATTENTION, parsed.layer_types, model)
    return model.with_attention(without_rope, rope=None).with_window(read_window(config), sliding)


FAMILIES = [Family("smollm3", "SmolLM3ForCausalLM", smollm3)]
