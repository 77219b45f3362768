"""Reads from a configuration the sizes by which two models can be told apart."""

from collections.abc import Iterable
from typing import Any

# No quantizer changes these, whereas it may respell or add many other settings.
SIZE_SETTINGS = (
    "hidden_size",
    "num_hidden_layers",
    "intermediate_size",
    "moe_intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "num_experts",
    "num_local_experts",
    "n_routed_experts",
    "vocab_size",
)


def stated_sizes(config: dict[str, Any], names: Iterable[str] = SIZE_SETTINGS) -> dict[str, Any]:
    """Return those of the named settings that the language model's configuration states."""
    settings = config.get("text_config") or config
    return {name: settings[name] for name in names if settings.get(name) is not None}
