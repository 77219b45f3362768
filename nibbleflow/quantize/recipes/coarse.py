"""Makes the demo's older version: weight-only NVFP4 by plain rounding, with no calibration or ModelOpt."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.checkpoint.inventory import expected_tensors
from nibbleflow.checkpoint.manifest import Manifest, Provenance
from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.checkpoint.tensors import read_tensor
from nibbleflow.checkpoint.verify import verify
from nibbleflow.files.atomic import new_folder
from nibbleflow.files.shards import SINGLE
from nibbleflow.formats.nvfp4 import PackedNvfp4
from nibbleflow.formats.quantization import BLOCK, MODELOPT, TENSOR_NAMES, W4A16
from nibbleflow.kernels.fp4.packing import E2M1_MAX, MIN_SCALE, encode
from nibbleflow.quantize.export import finish_export, library_versions

MAX_BLOCK_SCALE = 256.0  # the largest power of two that E4M3 holds


def round_coarsely(snapshot: Snapshot, out: Path) -> Manifest:
    """Quantize with block scales that are powers of two: valid NVFP4, but less exact than ModelOpt's."""
    source = verify(snapshot.path)
    assert isinstance(source, Checkpoint), "the demo's model is of a built-in family"
    tensors = {name: read_tensor(source, name) for name, _ in expected_tensors(source.description)}
    targets = [
        entry
        for entry in source.description.architecture.parameters()
        if entry.quantizable and not entry.stays_dense and not (entry.columns or 0) % BLOCK
    ]
    suffixes = TENSOR_NAMES[MODELOPT].weight_suffixes
    for parameter in targets:
        modules_by_part = [parameter.modules_of(part) for part, _ in parameter.parts]
        for fused_modules in zip(*modules_by_part, strict=True):
            amax = max(float(tensors[f"{module}.weight"].abs().max()) for module in fused_modules) or 1.0
            for module in fused_modules:
                weight = tensors[f"{module}.weight"]
                if parameter.transposed:
                    weight = weight.T.contiguous()
                global_scale = torch.tensor(amax / (E2M1_MAX * MAX_BLOCK_SCALE))
                for suffix, tensor in zip(suffixes, _round(weight, global_scale), strict=True):
                    tensors[f"{module}.{suffix}"] = tensor
    provenance = Provenance(
        source=snapshot.model,
        source_commit=snapshot.commit,
        recipe="coarse rounding",
        libraries=library_versions(),
    )
    with new_folder(out, source.size // 2) as staging:
        save_file(tensors, staging / SINGLE, metadata={"format": "pt"})
        return finish_export(staging, source.folder, W4A16, provenance)


def _round(weight: torch.Tensor, global_scale: torch.Tensor) -> PackedNvfp4:
    """Round a weight [rows, columns] to nearest, with each block scale rounded up to a power of two."""
    exact_scales = weight.abs().unflatten(1, (-1, BLOCK)).amax(dim=2).float() / (E2M1_MAX * global_scale)
    block_scales = exact_scales.clamp(MIN_SCALE, MAX_BLOCK_SCALE).log2().ceil().exp2().to(torch.float8_e4m3fn)
    return PackedNvfp4(
        encode(weight[None], block_scales[None], global_scale[None])[0], block_scales, global_scale
    )
