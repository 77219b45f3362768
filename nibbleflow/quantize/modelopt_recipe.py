"""Calibrates and exports with NVIDIA's ModelOpt."""

import copy
import gc
import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import psutil
import torch
from tqdm import tqdm

from nibbleflow.checkpoint.description import QUANT_CONFIG, read_json
from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.checkpoint.formats import read_quantization
from nibbleflow.checkpoint.parameters import EMBEDDING
from nibbleflow.checkpoint.shards import INDEX
from nibbleflow.checkpoint.values import DTYPES
from nibbleflow.errors import NibbleflowError, UsageError
from nibbleflow.quantize.selection import too_narrow
from nibbleflow.quantize.solve import SMALLEST_RANGE

log = logging.getLogger(__name__)


def run_modelopt(
    source: Checkpoint, config_name: str, sequences: list[list[int]], device: str, out: Path
) -> str:
    """Writes the shards into `out`, and returns the name of the algorithm that they declare."""
    with _quiet():
        config = _configuration(config_name, source, device)
        _require_memory(source, device)
        try:
            _calibrate_and_export(source, config, sequences, device, out)
        except torch.OutOfMemoryError as error:
            raise NibbleflowError(f"ModelOpt ran out of memory: {error}") from None
        finally:
            gc.collect()
            torch.cuda.empty_cache()  # an engine needs the card next
    declared = read_quantization({}, read_json(out, QUANT_CONFIG))
    if declared is None:
        raise NibbleflowError(f"ModelOpt's {config_name} quantizes nothing in this model.")
    for path in out.iterdir():  # its copies of the other files are incomplete or respelled
        if path.is_file() and path.suffix != ".safetensors" and path.name != INDEX:
            path.unlink()
    return declared.algorithm


def _configuration(name: str, source: Checkpoint, device: str) -> dict[str, Any]:
    import modelopt.torch.quantization as mtq

    if not isinstance(config := copy.deepcopy(getattr(mtq, name, None)), dict):
        known = sorted(entry for entry in dir(mtq) if "NVFP4" in entry and entry.endswith("_CFG"))
        raise UsageError(f"ModelOpt has no configuration {name}. It has {', '.join(known)}.")
    if device == "cpu" and config.get("algorithm") not in ("max", {"method": "max"}):
        raise UsageError(f"ModelOpt's {name} needs a CUDA GPU. Its max-scaling configurations run on a CPU.")
    for parameter in too_narrow(source.description.architecture):
        for part, _ in parameter.parts:
            # transformers holds a layer's experts as two stacked tensors, gate_up_proj and down_proj.
            stacked = part.replace(".{}.", ".").replace("gate_proj", "gate_up_proj")
            pattern = f"{stacked}_*" if parameter.experts else f"{part}.*"
            config["quant_cfg"].append({"quantizer_name": pattern, "enable": False})
    return config


def _require_memory(source: Checkpoint, device: str) -> None:
    item_bytes = DTYPES[source.tensors[f"{EMBEDDING}.weight"].dtype].itemsize
    needed = source.size * 4 // item_bytes if device == "cpu" else source.size
    free = psutil.virtual_memory().available if device == "cpu" else torch.cuda.mem_get_info()[0]
    if needed > free:
        raise NibbleflowError(
            f"ModelOpt holds the whole model in memory: {needed / 1e9:.1f} GB on the {device}, "
            f"where {free / 1e9:.1f} GB is free."
        )


def _calibrate_and_export(
    source: Checkpoint, config: dict[str, Any], sequences: list[list[int]], device: str, out: Path
) -> None:
    import modelopt.torch.quantization as mtq
    import transformers
    from modelopt.torch.export import export_hf_checkpoint

    transformers.logging.disable_progress_bar()
    stored = DTYPES[source.tensors[f"{EMBEDDING}.weight"].dtype]
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source.folder,
        dtype=torch.float32 if device == "cpu" else stored,  # most CPUs multiply bf16 ten times slower
        device_map=device,
        use_safetensors=True,
        trust_remote_code=False,
        experts_implementation="eager"
        if too_narrow(source.description.architecture)
        else None,  # grouped products need aligned rows
    )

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
