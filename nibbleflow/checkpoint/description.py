"""Reads a model's configuration files, which say enough to refuse it before any weight is fetched."""

from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from nibbleflow.checkpoint.overrides import LOADS_MTP_LAYER
from nibbleflow.errors import (
    CheckpointError,
    Fault,
    NibbleflowError,
    NotBuiltInError,
    summarize_validation_error,
)
from nibbleflow.files.small import read_json
from nibbleflow.formats.declaration import read_quantization
from nibbleflow.formats.quantization import FP8, MXFP4, Declaration, Quantization
from nibbleflow.models.architecture import Architecture
from nibbleflow.models.families import read_architecture

MAX_EOS_TOKENS = 32  # in the configuration files; the tokenizer may name one more
CONFIG = "config.json"
QUANT_CONFIG = "hf_quant_config.json"
GENERATION_CONFIG = "generation_config.json"
Overrides = dict[str, Any] | None  # entries that replace config.json's


@dataclass(frozen=True)
class ModelSummary:
    """What the configuration files of a model of any architecture say about it."""

    name: str  # of transformers' class
    model_type: str
    quantization: Declaration | None
    vocab_size: int
    context_length: int
    stop_token_ids: tuple[int, ...]
    builtin_obstacle: str | None = None  # why the built-in engine cannot read it

    @property
    def format(self) -> str:
        return self.quantization.algorithm if self.quantization else "16-bit"

    @property
    def has_input_scales(self) -> bool:
        """Whether 4-bit activations can be emulated."""
        return bool(self.quantization and self.quantization.has_input_scales)

    def require_source(self, model: str) -> None:
        """Refuse to quantize a model that a quantizer has put in 4 bits. gpt-oss is trained in MXFP4."""
        if self.quantization and not self.quantization.kinds <= {FP8, MXFP4}:
            raise NibbleflowError(
                f"{model} is already quantized ({self.format}). Give its 16-bit source. "
                "`release SOURCE --candidate MODEL` judges a checkpoint that another tool made."
            )


@dataclass(frozen=True)
class ModelDescription:
    """All that the built-in engine needs to know from a model's configuration files."""

    architecture: Architecture
    quantization: Declaration | None
    stop_token_ids: tuple[int, ...] = field(default=(), compare=False)
    has_packed_head: bool = False  # only the tensors show this, since few writers exclude a 16-bit head

    @property
    def format(self) -> str:
        return self.summary.format

    @property
    def summary(self) -> ModelSummary:
        model = self.architecture
        return ModelSummary(
            model.name,
            model.model_type,
            self.quantization,
            model.vocab_size,
            model.usable_context,
            self.stop_token_ids,
        )

    @cached_property  # hashing all the layers again at every use would add up
    def module_formats(self) -> Mapping[str, Quantization]:
        """The format of each module that the configuration promises to be quantized."""
        return _module_formats(self)

    @property
    def packed_modules(self) -> Set[str]:
        """The modules that the configuration promises to be quantized."""
        return self.module_formats.keys()


@lru_cache(maxsize=4)
def _module_formats(description: ModelDescription) -> Mapping[str, Quantization]:
    quantization = description.quantization
    if not quantization:
        return {}
    model = description.architecture
    quantizable = (parameter for parameter in model.parameters() if parameter.quantizable)
    modules = [module for parameter in quantizable for module, _ in parameter.modules()]
    if not model.tied_head and not description.has_packed_head:
        modules.remove(model.names.head)
    formats = ((module, quantization.format_under(model.names.spellings(module))) for module in modules)
    return {module: found for module, found in formats if found}


def describe(folder: Path, overrides: Overrides = None) -> ModelDescription:
    """Read a model for the built-in engine. Raise NotBuiltInError if that lacks its family or format."""
    config = read_config(folder, overrides)
    with config_errors(folder):
        architecture = read_architecture(config)
        quantization = read_declaration(folder, config)
    if config.get(LOADS_MTP_LAYER):
        architecture = architecture.with_mtp_layer()
    if quantization is not None and not quantization.module_formats:
        raise NotBuiltInError(f"{quantization.algorithm} weights are not supported by the built-in engine.")
    return ModelDescription(
        architecture, quantization, read_stop_token_ids(folder, config, architecture.vocab_size)
    )


def read_config(folder: Path, overrides: Overrides = None) -> dict[str, Any]:
    """Read a folder's config.json, with `overrides` replacing its entries."""
    if not folder.is_dir():
        raise CheckpointError(folder, [Fault(str(folder), "no such folder")])
    config = read_json(folder, CONFIG)
    if config is None:
        raise CheckpointError(folder, [Fault(CONFIG, "missing")])
    return config | (overrides or {})


def read_declaration(folder: Path, config: dict[str, Any]) -> Declaration | None:
    """Read how a folder declares its quantization. None means 16-bit."""
    return read_quantization(config, read_json(folder, QUANT_CONFIG))


@contextmanager
def config_errors(folder: Path) -> Iterator[None]:
    """Turn a ValueError into a fault of the folder's config.json."""
    try:
        yield
    except ValueError as error:
        problem = summarize_validation_error(error) if isinstance(error, ValidationError) else str(error)
        raise CheckpointError(folder, [Fault(CONFIG, problem)]) from None


def read_stop_token_ids(folder: Path, config: dict[str, Any], vocab_size: int) -> tuple[int, ...]:
    """Collect the `eos_token_id`s of the configuration files that lie within the vocabulary."""
    token_ids: set[int] = set()
    for source in (config, config.get("text_config"), read_json(folder, GENERATION_CONFIG)):
        declared = source.get("eos_token_id") if isinstance(source, dict) else None
        if not isinstance(declared, list):
            declared = [declared]
        token_ids.update(entry for entry in declared if isinstance(entry, int) and 0 <= entry < vocab_size)
    if len(token_ids) > MAX_EOS_TOKENS:
        raise CheckpointError(folder, [Fault("eos_token_id", f"has more than {MAX_EOS_TOKENS} entries")])
    return tuple(sorted(token_ids))
