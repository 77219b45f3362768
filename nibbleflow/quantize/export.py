"""Makes a folder of NVFP4 shards a self-contained, verified checkpoint."""

import json
import shutil
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

from nibbleflow.checkpoint.description import COMPANIONS, CONFIG, QUANT_CONFIG
from nibbleflow.checkpoint.folder import Checkpoint, open_checkpoint
from nibbleflow.checkpoint.manifest import MANIFEST, Manifest, Provenance, build_manifest
from nibbleflow.checkpoint.verify import verify
from nibbleflow.errors import NibbleflowError
from nibbleflow.files.hashing import FileRecord
from nibbleflow.files.small import read_json
from nibbleflow.formats.declaration import declare
from nibbleflow.formats.quantization import MODELOPT, Nvfp4
from nibbleflow.models.architecture import Architecture
from nibbleflow.models.parameters import HEAD, parameters
from nibbleflow.version import __version__


def declared_as(model: Architecture, algorithm: str, packed: Collection[str], dialect: str) -> Nvfp4:
    modules = {module for entry in parameters(model) if entry.columns for module, _ in entry.modules()}
    return Nvfp4(algorithm, tuple(sorted({HEAD, *modules}.difference(packed))), dialect)


def library_versions(*names: str) -> dict[str, str]:
    return {"nibbleflow": __version__} | {name: metadata.version(name) for name in ("torch", *names)}


def finish_export(
    folder: Path,
    source: Checkpoint,
    algorithm: str,
    packed: Collection[str],
    provenance: Provenance,
    hashed: Callable[[], dict[str, FileRecord]] = dict,
    dialect: str = MODELOPT,
) -> Manifest:
    """`packed` names the modules that the shards in `folder` hold in 4 bits."""
    if not packed:
        raise NibbleflowError(f"The recipe {provenance.recipe} quantizes nothing in this model.")
    quantization = declared_as(source.description.architecture, algorithm, packed, dialect)
    used_modelopt = provenance.libraries.get("nvidia-modelopt")
    inline, sidecar = declare(quantization, {"name": "modelopt", "version": used_modelopt or "0"})
    # The source's own spelling of its configuration is kept: older engines do not know transformers' newest.
    _write_json(folder / CONFIG, (read_json(source.folder, CONFIG) or {}) | {"quantization_config": inline})
    if sidecar:
        _write_json(folder / QUANT_CONFIG, sidecar)
    copy_companions(source.folder, folder)
    written = open_checkpoint(folder)
    with ThreadPoolExecutor(1) as pool:
        hashing = pool.submit(lambda: build_manifest(written, provenance, hashed()))
        verify(folder)
    return write_manifest(folder, hashing.result())


def copy_companions(source: Path, folder: Path) -> None:
    for name in COMPANIONS:
        if (source / name).is_file():
            shutil.copyfile(source / name, folder / name)
    for shard in folder.glob("*.safetensors"):
        shutil.copymode(folder / CONFIG, shard)  # safetensors writes files that only their owner can read


def write_manifest(folder: Path, manifest: Manifest) -> Manifest:
    (folder / MANIFEST).write_bytes(manifest.to_bytes())
    return manifest


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
