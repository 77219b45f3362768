"""Opens a folder of any architecture, refusing it unless it has the tensors that transformers expects."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from nibbleflow.checkpoint.contents import list_folder
from nibbleflow.checkpoint.description import (
    CONFIG,
    ModelSummary,
    Overrides,
    config_errors,
    read_config,
    read_declaration,
    read_stop_token_ids,
)
from nibbleflow.checkpoint.folder import WeightFiles, open_weights
from nibbleflow.checkpoint.pretrained.binding import Bindings, bind_weights
from nibbleflow.checkpoint.pretrained.skeleton import (
    Model,
    build_skeleton,
    decoder_layers,
    is_linear,
    is_stacked_experts,
)
from nibbleflow.checkpoint.tokenizer import vocabulary_faults
from nibbleflow.errors import CheckpointError, Fault
from nibbleflow.formats.quantization import FLOATS, NVFP4, W4A4, Declaration
from nibbleflow.formats.weight_formats import StoredWeight, find_weights

# Buffers and scales that some writers store, and that nothing here reads.
DISPOSABLE = re.compile(
    r".*\.(rotary_emb\.inv_freq|attn\.(masked_)?bias|[qkv]_scale|[kv]_zero_point|activation_scale)"
    r"|.*[._]input_(global_)?scale"
)
MTP_LAYER_COUNTS = ("num_nextn_predict_layers", "num_mtp_modules", "mtp_num_hidden_layers")
UNBOUNDED_CONTEXT = 32_768  # for models, such as Mamba, that have no longest position


@dataclass(frozen=True)
class PretrainedCheckpoint(WeightFiles):
    """Weights that are known to fill transformers' model for their configuration."""

    summary: ModelSummary
    config: dict[str, Any]
    skeleton: Model  # on the meta device, and shared: build another to fill
    weights: dict[str, StoredWeight]
    bindings: Bindings

    def numeric_tensors(self) -> list[str]:
        """List the tensors that must be finite. A buffer need not be: it may be a bound or a mask."""
        names = []
        for parameter, _ in self.skeleton.named_parameters(remove_duplicate=False):
            binding = self.bindings.by_parameter.get(parameter)
            for weight in binding.weight_names if binding else ():
                parts = self.weights[weight].parts
                names += [
                    name
                    for role, name in parts.items()
                    if role != "codes" or self.tensors[name].dtype == "F8_E4M3"
                ]
        return list(dict.fromkeys(names))

    def tied_copies(self) -> list[tuple[str, str]]:
        """Pair each plain tensor that is tied, but stored too, with the one that it must equal."""
        bindings = self.bindings.by_parameter
        pairs = [
            (bindings[tied].weight_names[0], bindings[original].weight_names[0])
            for tied, original in tied_parameters(self.skeleton).items()
            if tied in bindings and original in bindings
        ]
        return [pair for pair in pairs if not any(self.weights[name].format.kind for name in pair)]


def summarize_pretrained(folder: Path, overrides: Overrides, builtin_obstacle: str | None) -> ModelSummary:
    """Accept or refuse a model from its configuration files alone."""
    return _read_model(folder, read_config(folder, overrides), builtin_obstacle)[0]


def open_pretrained(
    folder: Path,
    overrides: Overrides = None,
    builtin_obstacle: str | None = None,
    needs_tokenizer: bool = True,
) -> PretrainedCheckpoint:
    """Open a whole checkpoint, checking its tensors' names, formats and shapes. No weight is read."""
    config = read_config(folder, overrides)
    summary, skeleton = _read_model(folder, config, builtin_obstacle)
    files = open_weights(folder)
    declaration = summary.quantization
    weights = find_weights(files.tensors, declaration.fp8_block if declaration else None)
    bindings = bind_weights(skeleton, weights)
    checkpoint = PretrainedCheckpoint(
        folder, files.shards, files.tensors, summary, config, skeleton, weights, bindings
    )
    faults = [fault for weight in weights.values() for fault in weight.faults]
    faults += bindings.faults
    faults += _missing_faults(checkpoint)
    faults += _unused_faults(checkpoint)
    faults += _format_faults(checkpoint)
    if needs_tokenizer:
        faults += vocabulary_faults(list_folder(folder))
    if faults:
        raise CheckpointError(folder, dict.fromkeys(faults))
    return checkpoint


def tied_parameters(model: Model) -> dict[str, str]:
    """Map each parameter that is tied to another, such as the head, to that other."""
    return dict(model.all_tied_weights_keys)


def _read_model(
    folder: Path, config: dict[str, Any], builtin_obstacle: str | None
) -> tuple[ModelSummary, Model]:
    with config_errors(folder):
        skeleton = build_skeleton(config)
        declaration = read_declaration(folder, config)
    decoder_layers(skeleton)  # refuses a model that has none
    text_config = skeleton.config.get_text_config()
    vocab_size = getattr(text_config, "vocab_size", None)
    if not isinstance(vocab_size, int):
        raise CheckpointError(folder, [Fault(CONFIG, "has no vocab_size")])
    context_length = getattr(text_config, "max_position_embeddings", None) or 0
    summary = ModelSummary(
        name=type(skeleton).__name__,
        model_type=config["model_type"],
        quantization=declaration,
        vocab_size=vocab_size,
        context_length=context_length if context_length > 0 else UNBOUNDED_CONTEXT,
        stop_token_ids=read_stop_token_ids(folder, config, vocab_size),
        builtin_obstacle=builtin_obstacle,
    )
    return summary, skeleton


def _missing_faults(checkpoint: PretrainedCheckpoint) -> Iterator[Fault]:
    """Name the parameters that transformers would fill with random numbers."""
    model = checkpoint.skeleton
    present = checkpoint.bindings.by_parameter.keys() | checkpoint.bindings.damaged
    for tied, original in tied_parameters(model).items():
        if tied in present or original in present:
            present |= {tied, original}
    optional = model._keys_to_ignore_on_load_missing or ()
    buffers = {name for name, _ in model.named_buffers()}
    for name in model.state_dict():
        if name not in present and not (name in buffers and any(re.search(rule, name) for rule in optional)):
            yield Fault(name, "missing")


def _unused_faults(checkpoint: PretrainedCheckpoint) -> Iterator[Fault]:
    """Name the tensors that show the configuration to be another model's: a bias or a layer too many.

    MTP layers, and whole modules beside the model such as a value head, are no fault.
    """
    model = checkpoint.skeleton
    text_config = model.config.get_text_config()
    num_layers = len(decoder_layers(model))
    num_mtp_layers = max(getattr(text_config, key, None) or 0 for key in MTP_LAYER_COUNTS)
    mtp_layers = [rf"\blayers\.{num_layers + index}\." for index in range(num_mtp_layers)]
    allowed = re.compile(
        "|".join([r"\bmtp[._]", *mtp_layers, *(model._keys_to_ignore_on_load_unexpected or ())])
    )
    used = {name for binding in checkpoint.bindings.by_parameter.values() for name in binding.weight_names}
    used_modules = {name.rpartition(".")[0] for name in used}
    layer_lists = {match[0] for name in used if (match := re.match(r".*?\.(?=\d+\.)", name))}
    for name in checkpoint.bindings.unused:
        if allowed.search(name) or DISPOSABLE.fullmatch(name):
            continue
        if name.startswith(tuple(layer_lists)) or name.rpartition(".")[0] in used_modules or "lora_" in name:
            yield Fault(name, f"not a tensor of {checkpoint.summary.format} {checkpoint.summary.name}")


def _format_faults(checkpoint: PretrainedCheckpoint) -> Iterator[Fault]:
    """Name the weights that are not stored as the configuration declares, which engines believe."""
    model = checkpoint.skeleton
    layers = tuple(f"{path}." for path in decoder_layers(model))
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for parameter, binding in checkpoint.bindings.by_parameter.items():
        if parameter not in parameters:
            continue
        path = parameter.rpartition(".")[0]
        module = model.get_submodule(path)
        is_gemm = (is_linear(module) and parameters[parameter].ndim == 2) or (
            is_stacked_experts(module) and parameters[parameter].ndim == 3
        )
        for name in binding.weight_names:
            weight = checkpoint.weights[name]
            if weight.format.kind is None:
                dtype = checkpoint.tensors[name].dtype
                if dtype not in FLOATS and torch.is_floating_point(parameters[parameter]):
                    yield Fault(name, f"type {dtype}, expected {' or '.join(FLOATS)}")
                if not (is_gemm and parameter.startswith(layers)):
                    continue
            if problem := _contradiction(checkpoint.summary.quantization, weight, path):
                yield Fault(next(iter(weight.parts.values())), problem)


def _contradiction(declaration: Declaration | None, weight: StoredWeight, path: str) -> str | None:
    """Compare a weight's format with its declaration, under its stored name or transformers' `path`."""
    kind = weight.format.kind
    if declaration is None:
        return f"stored as {kind}, but the configuration declares no quantization" if kind else None
    if kind and kind not in declaration.kinds:
        return f"stored as {kind}, but the configuration declares {declaration.algorithm}"
    declared = {declaration.kind_of(weight.module), declaration.kind_of(path)}
    if kind in declared or not (declaration.lists_modules or kind == NVFP4):
        lacks_scale = kind == NVFP4 and declaration.algorithm == W4A4 and "input_scale" not in weight.parts
        return "has no input scale, which NVFP4 with 4-bit activations needs" if lacks_scale else None
    if kind is None:
        return (
            f"stored unquantized, but the configuration declares {declaration.kind_of(weight.module)} for it"
        )
    if kind != NVFP4 and NVFP4 not in declared:  # DeepSeek-V4's exports keep their source's FP8 unlisted
        return None
    return (
        f"stored as {kind}, "
        f"but the configuration declares {declaration.kind_of(weight.module) or '16 bits'} for it"
    )
