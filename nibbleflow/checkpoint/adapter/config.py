"""Reads adapter_config.json, refusing each setting whose effect a merge would lose."""

import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, FiniteFloat, PositiveInt, ValidationError, field_validator

from nibbleflow.checkpoint.contents import ADAPTER_CONFIG
from nibbleflow.errors import CheckpointError, Fault, UnsupportedError, summarize_validation_error
from nibbleflow.files.small import read_json

ADAPTER_WEIGHTS = "adapter_model.safetensors"
PICKLED_ADAPTER = "adapter_model.bin"
# Settings that matter only in training, or whose effect the adapter's tensors or the model's modules show.
HARMLESS_SETTINGS = frozenset(
    {
        "auto_mapping",
        "bias",
        "eva_config",
        "exclude_modules",
        "fan_in_fan_out",
        "inference_mode",
        "layers_pattern",
        "layers_to_transform",
        "loftq_config",
        "lora_bias",
        "lora_dropout",
        "megatron_core",
        "modules_to_tie",
        "qalora_group_size",
        "runtime_config",
        "target_modules",
        "target_modules_to_tie",
    }
)
# The others, such as PiSSA and LoftQ, change the base's weights before training begins.
PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")

Value = TypeVar("Value")


class AdapterConfig(BaseModel):
    """The settings of a LoRA adapter that decide its merge. The defaults are PEFT's."""

    peft_type: str
    peft_version: str | None = None
    task_type: str | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    rank_pattern: dict[str, PositiveInt] | None = None
    alpha_pattern: dict[str, FiniteFloat] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    init_lora_weights: bool | str = True
    modules_to_save: list[str] | None = None
    target_parameters: list[str] | None = None
    ensure_weight_tying: bool = False

    @field_validator("rank_pattern", "alpha_pattern")
    @classmethod
    def _check_patterns(cls, patterns: dict[str, Any] | None) -> dict[str, Any] | None:
        for pattern in patterns or ():
            try:
                _compile(pattern)
            except re.error:
                raise ValueError(f"{pattern!r} is not a regular expression") from None
        return patterns

    def rank_of(self, target: str) -> int:
        """Return the rank of a targeted module or parameter."""
        return _first_match(self.rank_pattern, target, self.r)

    def scale_of(self, target: str) -> float:
        """Return the factor by which a target's low-rank product is multiplied."""
        rank = self.rank_of(target)
        alpha = _first_match(self.alpha_pattern, target, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets_parameter(self, name: str) -> bool:
        """Say whether `target_parameters` names a parameter."""
        return any(f".{name}".endswith(f".{target}") for target in self.target_parameters or ())

    def saves_module(self, module: str) -> bool:
        """Say whether PEFT trained a copy of the module, which is no longer tied to any other."""
        return module.endswith(tuple(self.modules_to_save or ()))


def read_adapter_config(folder: Path, files: Collection[str], name: str) -> AdapterConfig:
    """Accept or refuse an adapter from its configuration and the names of its `files`."""
    document = read_json(folder, ADAPTER_CONFIG)
    if document is None:
        raise CheckpointError(name, [Fault(ADAPTER_CONFIG, "missing")])
    if document.get("peft_type") != "LORA":
        kind = document.get("peft_type")
        raise UnsupportedError(f"{name} is a PEFT adapter of type {kind}, and only LORA can be merged.")
    try:
        config = AdapterConfig.model_validate(document)
    except ValidationError as error:
        raise CheckpointError(name, [Fault(ADAPTER_CONFIG, summarize_validation_error(error))]) from None
    if config.task_type not in (None, "CAUSAL_LM"):
        raise UnsupportedError(
            f"{name} is an adapter for {config.task_type}, not for a causal language model."
        )
    if config.init_lora_weights not in PLAIN_INITIALIZATIONS:
        raise UnsupportedError(
            f"{name} has init_lora_weights={config.init_lora_weights!r}, so it may have been trained on "
            "other weights than its base's. Merge it with PEFT, and give the merged model."
        )
    known = HARMLESS_SETTINGS | AdapterConfig.model_fields.keys()
    if unknown := sorted(key for key, value in document.items() if value and key not in known):
        raise UnsupportedError(f"{name} sets {', '.join(unknown)}, which nibbleflow cannot merge.")
    if ADAPTER_WEIGHTS not in files:
        problem = "missing"
        if PICKLED_ADAPTER in files:
            problem += f"; {PICKLED_ADAPTER} is pickled and is never loaded, so convert it"
        raise CheckpointError(name, [Fault(ADAPTER_WEIGHTS, problem)])
    return config


def _first_match(patterns: Mapping[str, Value] | None, target: str, default: Value) -> Value:
    matches = (value for pattern, value in (patterns or {}).items() if _compile(pattern).fullmatch(target))
    return next(matches, default)


def _compile(pattern: str) -> re.Pattern[str]:
    """Compile one of PEFT's patterns, which match the end of a name from a dot on."""
    return re.compile(rf"(.*\.)?({pattern})")
