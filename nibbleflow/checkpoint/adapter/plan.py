"""Matches an adapter's tensors with its base's parameters, which needs only the base's configuration."""

import copy
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file

from nibbleflow.checkpoint.adapter.config import ADAPTER_WEIGHTS, AdapterConfig
from nibbleflow.checkpoint.adapter.update import LowRank, Update
from nibbleflow.checkpoint.contents import TOKENIZER, VOCABULARIES, list_folder, matching
from nibbleflow.checkpoint.folder import WRAPPER_PREFIXES
from nibbleflow.checkpoint.pretrained.folder import tied_parameters
from nibbleflow.checkpoint.pretrained.skeleton import Model, build_skeleton, is_linear, is_transposed
from nibbleflow.checkpoint.tokenizer import embedding_faults, read_tokenizer
from nibbleflow.errors import CheckpointError, Fault
from nibbleflow.files.shards import parse_header, read_shard
from nibbleflow.formats.bits import NOT_FINITE

PEFT_PREFIX = "base_model.model."
WRAPPED = ".base_layer"  # PEFT's name for the module inside one of its wrappers
LORA_KEY = re.compile(
    r"(?P<wrapper>.+)\.lora_(?:embedding_)?(?P<role>A|B|B\.bias|magnitude_vector)(?:\.weight)?"
)
# Earlier versions exchange the two factors of most experts, which a square matrix's shapes do not show.
PROVEN_EXPERT_LAYOUT = (0, 22)


@dataclass(frozen=True)
class MergePlan:
    """All that turns a base into the merged model."""

    config: dict[str, Any]  # the merged model's
    updates: dict[str, Update]  # by parameter
    untied: dict[str, str]  # from each parameter that is no longer tied to the one that it was tied to


class _Target(NamedTuple):
    """The parameter that a pair of factors changes."""

    module: Any
    path: str  # of the module, in the base
    attribute: str
    pattern_key: str  # what rank and alpha patterns are matched against


class _MismatchError(Exception):
    """Some of an adapter's tensors do not fit the base. The message says how."""


def plan_merge(folder: Path, adapter: AdapterConfig, base_config: dict[str, Any]) -> MergePlan:
    """Find a use for every tensor of the adapter in `folder`, or raise CheckpointError."""
    tensors = _read_tensors(folder)
    config = copy.deepcopy(base_config)
    for section in _sections(config):
        section.pop("quantization_config", None)
    base = build_skeleton(config)
    factors: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    replacements = {}
    for key, tensor in tensors.items():
        if match := LORA_KEY.fullmatch(key):
            factors[match["wrapper"]][match["role"]] = tensor
        elif not _is_superseded(key, tensors):
            replacements[_name_in(base, key.replace(WRAPPED, ""))] = tensor

    model = _with_saved_vocabulary(base, config, replacements)
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    updates: dict[str, Update] = defaultdict(Update)
    faults = []
    for name, tensor in replacements.items():
        if name not in shapes:
            faults.append(Fault(name, f"not a tensor of {type(model).__name__} or of a LoRA adapter"))
        elif tensor.shape != shapes[name]:
            faults.append(Fault(name, f"shape {list(tensor.shape)}, expected {list(shapes[name])}"))
        else:
            updates[name].replacement = tensor
    for wrapper, parts in factors.items():
        try:
            _add_factors(updates, adapter, _find_target(model, adapter, wrapper), parts)
        except _MismatchError as error:
            faults.append(Fault(wrapper, str(error)))
    untied = _settle_ties(model, adapter, config, updates)
    for name, tensor in base.state_dict().items():
        if tensor.shape != shapes[name] and updates[name].replacement is None:
            faults.append(Fault(name, "missing, though the vocabulary was resized"))
    faults += _tokenizer_faults(folder, model)
    if faults:
        raise CheckpointError(folder, faults)
    return MergePlan(config, dict(updates), untied)


def _read_tensors(folder: Path) -> dict[str, torch.Tensor]:
    """Map the adapter's file into memory, and name its tensors as transformers would."""
    try:
        parse_header(read_shard(folder / ADAPTER_WEIGHTS))
    except ValueError as error:
        raise CheckpointError(folder, [Fault(ADAPTER_WEIGHTS, str(error))]) from None
    tensors = {}
    faults = []
    for key, tensor in load_file(folder / ADAPTER_WEIGHTS).items():
        name = WRAPPER_PREFIXES.sub("", key).removeprefix(PEFT_PREFIX)
        if name in tensors:
            faults.append(Fault(key, "stored twice"))
        elif tensor.element_size() == 1:
            faults.append(Fault(key, f"type {tensor.dtype}, but an adapter must not be quantized"))
        elif not tensor.isfinite().all():
            faults.append(Fault(key, NOT_FINITE))
        tensors[name] = tensor
    if not tensors:
        faults.append(Fault(ADAPTER_WEIGHTS, "holds no tensors"))
    if faults:
        raise CheckpointError(folder, faults)
    return tensors


def _is_superseded(key: str, tensors: dict[str, torch.Tensor]) -> bool:
    """Say whether a tensor is the frozen original, or a second copy, of one that the adapter also holds."""
    if ".original_module." in key:
        return key.replace(".original_module.", ".") in tensors
    trained = tensors.get(key.replace(".modules_to_save.", "."))
    return ".modules_to_save." in key and trained is not None and torch.equal(trained, tensors[key])


def _sections(config: dict[str, Any]) -> list[dict[str, Any]]:
    """List a configuration and, if it is a multimodal wrapper's, that of its text model."""
    return [section for section in (config, config.get("text_config")) if isinstance(section, dict)]


def _path_of(model: Model, module: Any) -> str:
    return next(name for name, each in model.named_modules() if each is module)


def _name_in(model: Model, name: str) -> str:
    """Translate a name from an adapter that was trained on only the text model of a multimodal wrapper."""
    inner = getattr(model, "model", None)
    child = name.removeprefix("model.").partition(".")[0]
    if name.startswith("model.") and hasattr(inner, "language_model") and not hasattr(inner, child):
        return f"model.language_model.{name.removeprefix('model.')}"
    return name


def _with_saved_vocabulary(
    base: Model, config: dict[str, Any], replacements: dict[str, torch.Tensor]
) -> Model:
    """Give `config` the vocabulary size of the embedding that the adapter holds, and return its model."""
    embedding = base.get_input_embeddings()
    saved = replacements.get(f"{_path_of(base, embedding)}.weight")
    if saved is None or saved.ndim != 2 or len(saved) in (0, len(embedding.weight)):
        return base
    for section in _sections(config):
        if "vocab_size" in section or "text_config" not in section:
            section["vocab_size"] = len(saved)
    return build_skeleton(config)


def _find_target(model: Model, adapter: AdapterConfig, wrapper: str) -> _Target:
    """Find the parameter that one of PEFT's wrappers changes."""
    name = wrapper.replace(WRAPPED, "")
    path = _name_in(model, name)
    try:
        module = model.get_submodule(path)
    except AttributeError:
        raise _MismatchError(f"not a module of {type(model).__name__}") from None
    own = [attribute for attribute, _ in module.named_parameters(recurse=False)]
    targeted = [attribute for attribute in own if adapter.targets_parameter(f"{name}.{attribute}")]
    depth = wrapper.count(WRAPPED)
    if depth < len(targeted):
        attribute = targeted[-1 - depth]  # each parameter's wrapper encloses that of the one before it
        return _Target(module, path, attribute, f"{name}.{attribute}")
    if depth or not (is_linear(module) or isinstance(module, torch.nn.Embedding)):
        raise _MismatchError(f"LoRA on a {type(module).__name__} cannot be merged")
    return _Target(module, path, "weight", name)


def _add_factors(
    updates: dict[str, Update], adapter: AdapterConfig, target: _Target, parts: dict[str, torch.Tensor]
) -> None:
    """Check one wrapper's tensors against their target, and record what they do to it."""
    module = target.module
    shape = getattr(module, target.attribute).shape
    if len(shape) not in (2, 3):
        raise _MismatchError(f"LoRA on a parameter of shape {list(shape)} cannot be merged")
    is_stack = len(shape) == 3
    if is_stack:
        transposed = getattr(module, "is_transposed", False)  # PEFT's view, which differs for Llama 4
        _require_known_layout(adapter, shape, transposed)
    else:
        transposed = is_transposed(module) or isinstance(module, torch.nn.Embedding)
    num_outputs, num_inputs = reversed(shape[-2:]) if transposed else shape[-2:]
    num_experts = shape[0] if is_stack else 1
    rank = adapter.rank_of(target.pattern_key)
    expected = {"A": [num_experts * rank, num_inputs], "B": [num_outputs, num_experts * rank]}
    if adapter.use_dora and not is_stack:
        expected["magnitude_vector"] = [num_outputs]
    if "B.bias" in parts and getattr(module, "bias", None) is not None:
        expected["B.bias"] = [num_outputs]
    for role in sorted(expected.keys() | parts.keys()):
        if role not in parts:
            raise _MismatchError(f"lora_{role} is missing")
        if role not in expected:
            raise _MismatchError(f"lora_{role} has no place in the base or in the adapter's configuration")
        if list(parts[role].shape) != expected[role]:
            raise _MismatchError(
                f"lora_{role} has shape {list(parts[role].shape)}, expected {expected[role]}"
            )

    a = parts["A"]
    b = parts["B"]
    if is_stack:
        a = a.view(num_experts, rank, num_inputs)
        b = b.view(num_outputs, rank, num_experts).permute(2, 0, 1)
    scale = adapter.scale_of(target.pattern_key)
    term = LowRank(a, b, scale, transposed, parts.get("magnitude_vector"))
    updates[f"{target.path}.{target.attribute}"].low_rank = term
    if "B.bias" in parts:
        updates[f"{target.path}.bias"].offset = scale * parts["B.bias"].double()


def _require_known_layout(adapter: AdapterConfig, shape: torch.Size, transposed: bool) -> None:
    version = tuple(int(number) for number in re.findall(r"\d+", adapter.peft_version or "")[:2])
    if shape[1] == shape[2] and not transposed and version < PROVEN_EXPERT_LAYOUT:
        raise _MismatchError("this version of PEFT may have exchanged the factors of these square experts")


def _settle_ties(
    model: Model, adapter: AdapterConfig, config: dict[str, Any], updates: dict[str, Update]
) -> dict[str, str]:
    """Share what tied parameters shared in training, and untie them in `config` if they have come apart."""
    ties = tied_parameters(model)
    touched = {tied: original for tied, original in ties.items() if updates.keys() & {tied, original}}
    for pair in touched.items():
        for giver, taker in (pair, pair[::-1]):
            is_shared = adapter.ensure_weight_tying or not adapter.saves_module(giver.rpartition(".")[0])
            if is_shared and updates[taker].replacement is None:
                updates[taker].replacement = updates[giver].replacement
    if all(updates[tied].equals(updates[original]) for tied, original in touched.items()):
        return {}
    for section in _sections(config):
        section["tie_word_embeddings"] = False
    return ties


def _tokenizer_faults(folder: Path, model: Model) -> list[Fault]:
    if not matching(list_folder(folder), VOCABULARIES):
        return []
    tokenizer = read_tokenizer(folder)
    vocab_size = len(model.get_input_embeddings().weight)
    # Scripts add a padding token without an embedding. Any other was trained, and its embedding is lost.
    named_tokens = set(tokenizer.special_tokens.values())
    token_ids = [index for token, index in tokenizer.backend.get_vocab().items() if token not in named_tokens]
    if max(token_ids, default=0) < vocab_size:
        return list(embedding_faults(tokenizer, vocab_size))
    problem = (
        f"has token id {max(token_ids)}, but the adapter holds no embedding beyond the first {vocab_size}"
    )
    return [Fault(TOKENIZER, problem)]
