"""Reads a model's configuration files, which say enough to refuse it before any weight is fetched."""

from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from nibbleflow.errors import CheckpointError, Fault, UnsupportedError, summarize_validation_error
from nibbleflow.files.small import read_json
from nibbleflow.formats.declaration import read_quantization
from nibbleflow.formats.quantization import Quantization
from nibbleflow.models.architecture import Architecture
from nibbleflow.models.families import read_architecture
from nibbleflow.models.parameters import parameters

MAX_EOS_TOKENS = 32
CONFIG = "config.json"
QUANT_CONFIG = "hf_quant_config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
# Everything but weights and configuration that makes a model folder self-contained.
COMPANION_FILES = (
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "LICENSE",
    "LICENSE.txt",
    "LICENSE.md",
    "NOTICE",
)
Overrides = dict[str, Any] | None  # entries that replace config.json's


@dataclass(frozen=True)
class ModelDescription:
    """What a model's configuration files say about it."""

    architecture: Architecture
    quantization: Quantization | None
    stop_token_ids: tuple[int, ...] = field(default=(), compare=False)

    @property
    def format(self) -> str:
        return self.quantization.algorithm if self.quantization else "16-bit"

    @property
    def packed_modules(self) -> frozenset[str]:
        """The modules that the configuration promises in 4 bits."""
        return _packed_modules(self)


@lru_cache(maxsize=4)
def _packed_modules(description: ModelDescription) -> frozenset[str]:
    quantization = description.quantization
    if not quantization:
        return frozenset()
    quantizable = (parameter for parameter in parameters(description.architecture) if parameter.quantizable)
    modules = (module for parameter in quantizable for module, _ in parameter.modules())
    return frozenset(module for module in modules if not quantization.excludes_module(module))


def unsupported_reason(folder: Path) -> str | None:
    """Say why nibbleflow cannot run this 16-bit model, which ModelOpt may still be able to quantize.

    Return None if it can. An unsupported model that is already quantized raises UnsupportedError.
    """
    try:
        describe(folder)
    except UnsupportedError as error:
        if (read_json(folder, CONFIG) or {}).get("quantization_config") or (folder / QUANT_CONFIG).exists():
            raise
        return str(error)
    return None


def describe(folder: Path, overrides: Overrides = None) -> ModelDescription:
    """Read a folder's configuration files, with `overrides` replacing entries of config.json."""
    if not folder.is_dir():
        raise CheckpointError(folder, [Fault(str(folder), "no such folder")])
    config = read_json(folder, CONFIG)
    if config is None:
        raise CheckpointError(folder, [Fault(CONFIG, "missing")])
    config |= overrides or {}
    try:
        architecture = read_architecture(config)
        quantization = read_quantization(config, read_json(folder, QUANT_CONFIG))
    except ValueError as error:
        problem = summarize_validation_error(error) if isinstance(error, ValidationError) else str(error)
        raise CheckpointError(folder, [Fault(CONFIG, problem)]) from None
    return ModelDescription(
        architecture, quantization, _read_stop_token_ids(folder, config, architecture.vocab_size)
    )


def _read_stop_token_ids(folder: Path, config: dict[str, Any], vocab_size: int) -> tuple[int, ...]:
    """Collect the `eos_token_id`s of both configuration files that lie within the vocabulary."""
    token_ids: set[int] = set()
    for source in (config, read_json(folder, GENERATION_CONFIG) or {}):
        declared = source.get("eos_token_id")
        if not isinstance(declared, list):
            declared = [declared]
        token_ids.update(entry for entry in declared if isinstance(entry, int) and 0 <= entry < vocab_size)
    if len(token_ids) > MAX_EOS_TOKENS:
        raise CheckpointError(folder, [Fault("eos_token_id", f"has more than {MAX_EOS_TOKENS} entries")])
    return tuple(sorted(token_ids))
