"""Builds transformers' model for a configuration, with no weights in it."""

import copy
from functools import cache
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D

from nibbleflow.errors import UnsupportedError
from nibbleflow.models.families.llama import rope_lost_to_scaling

Model = Any  # a transformers.PreTrainedModel
# Tables from a model_type to its class. A multimodal wrapper comes first, since its checkpoints name it.
CLASS_TABLES = (
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES",
    "MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES",
    "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
)
# Of a name that transformers has since changed, or that of a model which was saved without its head.
GENERATING_SUFFIXES = ("ForCausalLM", "ForConditionalGeneration", "Model")


def model_class(config: dict[str, Any]) -> type[Model]:
    """Find the class that config.json names, or else that of its model_type. No remote code is considered."""
    model_type = config.get("model_type")
    named = [str(name) for name in config.get("architectures") or []]
    tables = [getattr(modeling_auto, table) for table in CLASS_TABLES]
    for name in named:
        if name in _generating_classes():
            return getattr(transformers, name)
    for table in tables:
        if model_type in table and all(name.endswith(GENERATING_SUFFIXES) for name in named):
            return getattr(transformers, table[model_type])
    found = f"{', '.join(named) or 'The architecture'} (model_type {model_type!r})"
    if any(model_type in table for table in tables) or any(hasattr(transformers, name) for name in named):
        raise UnsupportedError(f"{found} is not a causal language model.")
    if config.get("auto_map"):
        raise UnsupportedError(
            f"{found} is not in transformers {transformers.__version__}. It needs the code in its own "
            "repository, and nibbleflow never runs remote code."
        )
    raise UnsupportedError(
        f"{found} is not in transformers {transformers.__version__}. Upgrade transformers."
    )


def build_skeleton(config: dict[str, Any], dtype: torch.dtype = torch.float32) -> Model:
    """Build the model on the meta device. Raise ValueError if the configuration is malformed."""
    transformers.logging.set_verbosity_error()  # it would advise installing kernels that are not used
    kind = model_class(config)
    if kind.__name__ == "MistralForCausalLM" and "layer_types" in config:  # as AutoConfig decides
        kind = transformers.MinistralForCausalLM
    unquantized = copy.deepcopy(config)
    for section in (unquantized, unquantized.get("text_config") or {}):
        # The second would let a configuration name a kernel to download and run.
        for key in ("quantization_config", "attn_implementation", "_attn_implementation", "auto_map"):
            section.pop(key, None)
        if lost := rope_lost_to_scaling(section):
            section["rope_scaling"] |= lost
    unquantized.pop("model_type", None)  # an alias, such as kimi_k2, would hide the class's name conversions
    try:
        parsed = kind.config_class.from_dict(kind.config_class._decode_special_floats(unquantized))
        if getattr(parsed, "is_encoder_decoder", False):
            raise UnsupportedError(f"{kind.__name__} has an encoder, so it is not a causal language model.")
        with torch.device("meta"):
            model = kind._from_config(parsed, dtype=dtype)
    except UnsupportedError:
        raise
    except ImportError as error:
        raise UnsupportedError(f"{kind.__name__} needs another package. {_first_line(error)}") from None
    except Exception as error:  # a model's constructor can fail in any way
        raise ValueError(f"transformers cannot build {kind.__name__} from it: {_first_line(error)}") from None
    return model.eval().requires_grad_(False)


def compute_buffers(model: Model, device: torch.device) -> None:
    """Give values to the buffers that no checkpoint stores, such as RoPE's frequencies."""
    for module in model.modules():
        module.__dict__.pop("_is_hf_initialized", None)
        for name in module._non_persistent_buffers_set:
            buffer = module._buffers.get(name)
            if buffer is not None:
                module._buffers[name] = torch.zeros_like(buffer, device=device)
    model.initialize_weights()  # parameters are still on the meta device, so it costs them nothing


def decoder_layers(model: Model) -> dict[str, torch.nn.Module]:
    """Find the text decoder's layers, by their paths: its list of modules with the most parameters."""
    decoder = model.get_decoder()
    if decoder is model.get_output_embeddings():  # some heads are named `decoder`
        decoder = model.base_model
    lists = [module for module in decoder.modules() if isinstance(module, torch.nn.ModuleList)]
    if not lists:
        raise UnsupportedError(f"{type(model).__name__} has no list of decoder layers.")
    layers = max(lists, key=lambda modules: sum(parameter.numel() for parameter in modules.parameters()))
    path = next(name for name, module in model.named_modules() if module is layers)
    return {f"{path}.{index}": layer for index, layer in enumerate(layers)}


def is_linear(module: torch.nn.Module) -> bool:
    """Say whether a module is a dense GEMM, which GPT-2's Conv1D is too."""
    return isinstance(module, torch.nn.Linear | Conv1D)


def is_stacked_experts(module: torch.nn.Module) -> bool:
    """Say whether a module holds all of a layer's experts in three-dimensional parameters."""
    down = getattr(module, "down_proj", None)
    return isinstance(down, torch.Tensor) and down.ndim == 3


def is_transposed(module: torch.nn.Module) -> bool:
    """Say whether a linear module or a stack of experts holds its matrices as [inputs, outputs]."""
    if is_stacked_experts(module):
        return getattr(module, "is_transposed", type(module).__name__ == "Llama4TextExperts")
    return isinstance(module, Conv1D)


@cache
def _generating_classes() -> frozenset[str]:
    return frozenset(name for table in CLASS_TABLES for name in getattr(modeling_auto, table).values())


def _first_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
