"""Calibrates and exports with NVIDIA's ModelOpt."""

import copy
import gc
import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import resources
from pathlib import Path
from typing import Any

import psutil
import torch

from nibbleflow.checkpoint.description import CONFIG, QUANT_CONFIG
from nibbleflow.checkpoint.pretrained.folder import PretrainedCheckpoint
from nibbleflow.checkpoint.pretrained.skeleton import is_stacked_experts
from nibbleflow.errors import CheckpointError, Fault, NibbleflowError, UnsupportedError, UsageError
from nibbleflow.files.shards import INDEX
from nibbleflow.files.small import read_json
from nibbleflow.formats.quantization import BLOCK
from nibbleflow.formats.values import DTYPES
from nibbleflow.kernels.fp4.rounding import MIN_AMAX
from nibbleflow.progress import show_progress

log = logging.getLogger(__name__)
RECIPE_FOLDER = "general/ptq"


def run_modelopt(
    source: PretrainedCheckpoint, config_name: str, sequences: list[list[int]], device: str, out: Path
) -> str:
    """Write ModelOpt's shards and configuration into `out`, and return the algorithm that it declares."""
    with _capture_output():
        config = _load_config(config_name, device)
        _require_memory(source, device)
        try:
            _calibrate_and_export(source, config, sequences, device, out)
        except torch.OutOfMemoryError as error:
            raise NibbleflowError(f"ModelOpt ran out of memory: {error}") from None
        finally:
            gc.collect()
            torch.cuda.empty_cache()  # an engine needs the GPU next
    declared = (read_json(out, QUANT_CONFIG) or {}).get("quantization", {})
    algorithm = declared.get("quant_algo")
    if not algorithm:
        raise NibbleflowError(f"ModelOpt's {config_name} quantizes no weight of this model.")
    for path in out.iterdir():  # its copies of the other files are incomplete or reformatted
        is_needed = path.suffix == ".safetensors" or path.name in (INDEX, CONFIG, QUANT_CONFIG)
        if path.is_file() and not is_needed:
            path.unlink()
    group_size = declared.get("group_size") or BLOCK
    return algorithm if group_size == BLOCK else f"{algorithm} in blocks of {group_size}"


def _load_config(name: str, device: str) -> dict[str, Any]:
    """Load one of ModelOpt's configuration constants or recipe files by its name."""
    import modelopt.torch.quantization as mtq
    from modelopt.recipe import load_recipe

    recipe_folder = resources.files("modelopt_recipes") / RECIPE_FOLDER
    recipe_names = sorted(
        Path(file.name).stem for file in recipe_folder.iterdir() if file.name.startswith("nvfp4")
    )
    if name in recipe_names:
        config = load_recipe(f"{RECIPE_FOLDER}/{name}").quantize.model_dump(exclude_unset=True)
    else:
        config = copy.deepcopy(getattr(mtq, name, None))
        if not isinstance(config, dict):
            constants = sorted(entry for entry in dir(mtq) if "NVFP4" in entry and entry.endswith("_CFG"))
            raise UsageError(
                f"ModelOpt has no configuration {name}. It has {', '.join(constants + recipe_names)}."
            )
    algorithm = config.get("algorithm", "max")
    if device == "cpu" and _method_of(algorithm) != "max":
        raise UsageError(f"ModelOpt's {name} needs a CUDA GPU. Its max-scaling configurations run on a CPU.")
    return config


def _method_of(algorithm: Any) -> Any:
    """Return the name of a calibration algorithm, which ModelOpt gives alone or in a dictionary."""
    return algorithm["method"] if isinstance(algorithm, dict) else algorithm


def _unaligned_patterns(model: Any) -> Iterator[str]:
    """Yield the patterns of the quantizers whose width is not a whole number of blocks.

    ModelOpt would notice these only at export.
    """
    for name, module in model.named_modules():
        widths = [module.in_features] if isinstance(module, torch.nn.Linear) else []
        if is_stacked_experts(module):
            widths = module.down_proj.shape[1:]
        if any(width % BLOCK for width in widths):
            yield f"{name}.*"


def _stored_dtype(source: PretrainedCheckpoint) -> torch.dtype:
    """Return the dtype of the checkpoint's largest tensor."""
    largest = max(source.tensors.values(), key=lambda tensor: tensor.end - tensor.start)
    return DTYPES[largest.dtype]


def _require_memory(source: PretrainedCheckpoint, device: str) -> None:
    """Raise NibbleflowError if the whole model does not fit in the device's free memory."""
    if device == "cpu":
        needed_bytes = source.size * 4 // _stored_dtype(source).itemsize  # it is loaded in float32
        free_bytes = psutil.virtual_memory().available
    else:
        needed_bytes = source.size
        free_bytes, _ = torch.cuda.mem_get_info()
    if needed_bytes > free_bytes:
        raise NibbleflowError(
            f"ModelOpt holds the whole model in memory: {needed_bytes / 1e9:.1f} GB on the {device}, "
            f"where {free_bytes / 1e9:.1f} GB is free."
        )


def _load_model(source: PretrainedCheckpoint, device: str) -> Any:
    """Load the model with transformers, refusing missing or misshapen tensors."""
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        model, loading_info = type(source.skeleton).from_pretrained(
            source.folder,
            dtype=torch.float32 if device == "cpu" else _stored_dtype(source),  # most CPUs are slow in bf16
            device_map=device,
            use_safetensors=True,
            trust_remote_code=False,
            # The grouped GEMM needs aligned rows.
            experts_implementation="eager" if any(_unaligned_patterns(source.skeleton)) else None,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    except ValueError as error:
        cause = str(error).splitlines()[0]
        raise UnsupportedError(
            f"transformers cannot load {source.folder} as a language model: {cause}"
        ) from None
    # transformers would fill these with random numbers, and ModelOpt would quantize those.
    faults = [Fault(name, "missing") for name in sorted(loading_info["missing_keys"])]
    faults += [Fault(entry[0], "has another shape") for entry in sorted(loading_info["mismatched_keys"])]
    if faults:
        raise CheckpointError(source.folder, faults)
    return model


def _calibrate_and_export(
    source: PretrainedCheckpoint, config: dict[str, Any], sequences: list[list[int]], device: str, out: Path
) -> None:
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model = _load_model(source, device)
    stored_dtype = _stored_dtype(source)
    left_out = ["*mm_projector*", *_unaligned_patterns(model)]  # text never reaches Kimi's projector
    config["quant_cfg"] += [{"quantizer_name": name, "enable": False} for name in left_out]

    def forward_loop(model: Any) -> None:
        with show_progress("Calibrating", len(sequences), "sequences") as advance:
            for token_ids in sequences:
                model(torch.tensor([token_ids], device=device), use_cache=False, logits_to_keep=1)
                advance(1)

    with torch.no_grad():
        mtq.quantize(model, config, forward_loop)
        for module in model.modules():
            if isinstance(module, mtq.nn.TensorQuantizer) and module.is_enabled and module.amax is not None:
                module.amax.masked_fill_(module.amax == 0, MIN_AMAX)  # or its scales would be NaN
        log.info("Calibrated; exporting")
        export_hf_checkpoint(model.to(stored_dtype), dtype=stored_dtype, export_dir=out)


@contextmanager
def _capture_output() -> Iterator[None]:
    """Send ModelOpt's prints and warnings to the debug log, because standard output is kept for results.

    What matters in them is verified afterwards.
    """
    with redirect_stdout(io.StringIO()) as stdout, warnings.catch_warnings(record=True) as caught:
        try:
            yield
        finally:
            log.debug("ModelOpt said: %s%s", stdout.getvalue(), [str(warning.message) for warning in caught])
