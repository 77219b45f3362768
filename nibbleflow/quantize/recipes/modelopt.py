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
from tqdm import tqdm

from nibbleflow.checkpoint.description import CONFIG, QUANT_CONFIG
from nibbleflow.checkpoint.folder import Checkpoint, WeightFiles
from nibbleflow.errors import CheckpointError, Fault, NibbleflowError, UnsupportedError, UsageError
from nibbleflow.files.shards import INDEX
from nibbleflow.files.small import read_json
from nibbleflow.formats.quantization import BLOCK
from nibbleflow.formats.values import DTYPES
from nibbleflow.models.parameters import Parameter
from nibbleflow.quantize.recipes.solve import SMALLEST_RANGE
from nibbleflow.quantize.selection import too_narrow

log = logging.getLogger(__name__)
RECIPES = "general/ptq"


def run_modelopt(
    source: WeightFiles, config_name: str, sequences: list[list[int]], device: str, out: Path
) -> str:
    """Writes the shards and their configuration into `out`, and returns the algorithm that it declares."""
    with _quiet():
        config = _configuration(config_name, device)
        _require_memory(source, device)
        try:
            _calibrate_and_export(source, config, sequences, device, out)
        except torch.OutOfMemoryError as error:
            raise NibbleflowError(f"ModelOpt ran out of memory: {error}") from None
        finally:
            gc.collect()
            torch.cuda.empty_cache()  # an engine needs the card next
    declared = (read_json(out, QUANT_CONFIG) or {}).get("quantization", {})
    if not (algorithm := declared.get("quant_algo")):
        raise NibbleflowError(f"ModelOpt's {config_name} quantizes no weight of this model.")
    for path in out.iterdir():  # its copies of the other files are incomplete or respelled
        if (
            path.is_file()
            and path.suffix != ".safetensors"
            and path.name not in (INDEX, CONFIG, QUANT_CONFIG)
        ):
            path.unlink()
    return (
        algorithm
        if (group := declared.get("group_size") or BLOCK) == BLOCK
        else f"{algorithm} in blocks of {group}"
    )


def _configuration(name: str, device: str) -> dict[str, Any]:
    """One of ModelOpt's constants, or of its recipe files."""
    import modelopt.torch.quantization as mtq
    from modelopt.recipe import load_recipe

    recipes = resources.files("modelopt_recipes") / RECIPES
    files = sorted(Path(file.name).stem for file in recipes.iterdir() if file.name.startswith("nvfp4"))
    if name in files:
        config = load_recipe(f"{RECIPES}/{name}").quantize.model_dump(exclude_unset=True)
    elif not isinstance(config := copy.deepcopy(getattr(mtq, name, None)), dict):
        known = sorted(entry for entry in dir(mtq) if "NVFP4" in entry and entry.endswith("_CFG"))
        raise UsageError(f"ModelOpt has no configuration {name}. It has {', '.join(known + files)}.")
    algorithm = config.get("algorithm", "max")
    if device == "cpu" and (algorithm["method"] if isinstance(algorithm, dict) else algorithm) != "max":
        raise UsageError(f"ModelOpt's {name} needs a CUDA GPU. Its max-scaling configurations run on a CPU.")
    return config


def _narrow_patterns(source: WeightFiles, model: torch.nn.Module) -> Iterator[str]:
    """ModelOpt would find only at export that a width is not a whole number of blocks."""
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and module.in_features % BLOCK:
            yield f"{name}.*"
    for parameter in filter(lambda entry: entry.experts, _too_narrow(source)):
        # transformers holds a layer's experts as two stacked tensors, gate_up_proj and down_proj.
        yield parameter.parts[0][0].replace(".{}.", ".").replace("gate_proj", "gate_up_proj") + "_*"


def _too_narrow(source: WeightFiles) -> list[Parameter]:
    return too_narrow(source.description.architecture) if isinstance(source, Checkpoint) else []


def _stored_type(source: WeightFiles) -> torch.dtype:
    largest = max(source.tensors.values(), key=lambda tensor: tensor.end - tensor.start)
    return DTYPES[largest.dtype]


def _require_memory(source: WeightFiles, device: str) -> None:
    needed = source.size * 4 // _stored_type(source).itemsize if device == "cpu" else source.size
    free = psutil.virtual_memory().available if device == "cpu" else torch.cuda.mem_get_info()[0]
    if needed > free:
        raise NibbleflowError(
            f"ModelOpt holds the whole model in memory: {needed / 1e9:.1f} GB on the {device}, "
            f"where {free / 1e9:.1f} GB is free."
        )


def _load(source: WeightFiles, device: str) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            source.folder,
            dtype=torch.float32 if device == "cpu" else _stored_type(source),  # most CPUs are slow in bf16
            device_map=device,
            use_safetensors=True,
            trust_remote_code=False,
            experts_implementation="eager" if _too_narrow(source) else None,  # grouping needs aligned rows
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    except ValueError as error:
        cause = str(error).splitlines()[0]
        raise UnsupportedError(
            f"transformers cannot load {source.folder} as a language model: {cause}"
        ) from None
    # transformers would fill these with random numbers, and ModelOpt would quantize those.
    faults = [Fault(name, "missing") for name in sorted(report["missing_keys"])]
    faults += [Fault(entry[0], "has another shape") for entry in sorted(report["mismatched_keys"])]
    if faults:
        raise CheckpointError(source.folder, faults)
    return model


def _calibrate_and_export(
    source: WeightFiles, config: dict[str, Any], sequences: list[list[int]], device: str, out: Path
) -> None:
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model = _load(source, device)
    stored = _stored_type(source)
    config["quant_cfg"] += [
        {"quantizer_name": name, "enable": False} for name in _narrow_patterns(source, model)
    ]

    def read_calibration(model: Any) -> None:
        for tokens in tqdm(sequences, "Calibrating", disable=None, leave=False):
            model(torch.tensor([tokens], device=device), use_cache=False, logits_to_keep=1)

    with torch.no_grad():
        mtq.quantize(model, config, read_calibration)
        for module in model.modules():
            if isinstance(module, mtq.nn.TensorQuantizer) and module.is_enabled and module.amax is not None:
                module.amax.masked_fill_(module.amax == 0, SMALLEST_RANGE)  # or its scales would be NaN
        log.info("Calibrated; exporting")
        export_hf_checkpoint(model.to(stored), dtype=stored, export_dir=out)


@contextmanager
def _quiet() -> Iterator[None]:
    """ModelOpt reports on standard output, which is kept for results. What matters is verified afterwards."""
    with redirect_stdout(io.StringIO()) as chatter, warnings.catch_warnings(record=True) as caught:
        try:
            yield
        finally:
            log.debug("ModelOpt said: %s%s", chatter.getvalue(), [str(warning.message) for warning in caught])
