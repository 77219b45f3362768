"""Weight-only NVFP4 by plain rounding, with no calibration and no ModelOpt: the demo's older version."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from nibbleflow.checkpoint.inventory import expected_tensors
from nibbleflow.checkpoint.manifest import Manifest, Provenance
from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.checkpoint.tensors import read_pieces
from nibbleflow.files.atomic import new_folder
from nibbleflow.files.shards import SINGLE
from nibbleflow.formats.nvfp4 import Packed
from nibbleflow.formats.quantization import BLOCK, MODELOPT, TENSOR_NAMES, W4A16
from nibbleflow.kernels.fp4.packing import MAX_CODE, MIN_SCALE, encode
from nibbleflow.quantize.export import finish_export, library_versions
from nibbleflow.quantize.selection import select
from nibbleflow.quantize.source import open_source

LARGEST_POWER = 256.0  # of two that E4M3 holds


def round_coarsely(snapshot: Snapshot, out: Path) -> Manifest:
    """Every block scale is a power of two, which is valid NVFP4 and less exact than ModelOpt's."""
    source = open_source(snapshot)
    tensors = {
        name: torch.cat([*read_pieces(source, name)]).view(need.shape)
        for name, need in expected_tensors(source.description)
    }
    packed: list[str] = []
    for parameter in select(source.description.architecture, ())[0]:
        for fused in zip(*(parameter.modules_of(part) for part, _ in parameter.parts), strict=True):
            largest = max(float(tensors[f"{module}.weight"].abs().max()) for module in fused) or 1.0
            for module in fused:
                weight = tensors[f"{module}.weight"]
                stored = _round(
                    weight.T.contiguous() if parameter.transposed else weight,
                    torch.tensor(largest / (MAX_CODE * LARGEST_POWER)),
                )
                tensors |= {
                    f"{module}.{suffix}": t
                    for suffix, t in zip(TENSOR_NAMES[MODELOPT].weight_suffixes, stored, strict=True)
                }
            packed += fused
    provenance = Provenance(
        source=snapshot.model,
        source_commit=snapshot.commit,
        recipe="coarse rounding",
        libraries=library_versions(),
    )
    with new_folder(out, source.size // 2) as draft:
        save_file(tensors, draft / SINGLE, metadata={"format": "pt"})
        return finish_export(draft, source, W4A16, packed, provenance)


def _round(weight: torch.Tensor, global_scale: torch.Tensor) -> Packed:
    needed = weight.abs().unflatten(1, (-1, BLOCK)).amax(dim=2).float() / (MAX_CODE * global_scale)
    scales = needed.clamp(MIN_SCALE, LARGEST_POWER).log2().ceil().exp2().to(torch.float8_e4m3fn)
    return Packed(encode(weight[None], scales[None], global_scale[None])[0], scales, global_scale)
