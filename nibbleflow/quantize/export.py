"""Makes a folder of NVFP4 shards a self-contained, verified checkpoint."""

import json
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

from nibbleflow.checkpoint.contents import companion_files, copy_files, list_folder
from nibbleflow.checkpoint.description import CONFIG, QUANT_CONFIG
from nibbleflow.checkpoint.folder import NAMED_WEIGHTS, open_weights
from nibbleflow.checkpoint.manifest import MANIFEST, Manifest, Provenance, build_manifest
from nibbleflow.checkpoint.verify import verify
from nibbleflow.errors import NibbleflowError
from nibbleflow.files.hashing import FileRecord
from nibbleflow.files.small import read_json
from nibbleflow.formats.declaring import declare
from nibbleflow.formats.quantization import MODELOPT, Nvfp4
from nibbleflow.formats.weight_formats import find_weights
from nibbleflow.quantize.exclusions import list_exclusions
from nibbleflow.version import __version__


def library_versions(*names: str) -> dict[str, str]:
    """Return the versions of nibbleflow, torch and the named distributions."""
    return {"nibbleflow": __version__} | {name: metadata.version(name) for name in ("torch", *names)}


def finish_export(
    folder: Path,
    source: Path,
    algorithm: str,
    provenance: Provenance,
    known_hashes: Callable[[], dict[str, FileRecord]] = dict,
    dialect: str = MODELOPT,
) -> Manifest:
    """Add the configuration, the companion files and the manifest to the shards in `folder`, and verify it.

    `known_hashes` returns the hashes of the files that need not be read again.
    """
    files = open_weights(folder)
    weights = find_weights(files.tensors, None)
    module_kinds = {weight.module: weight.format.kind for weight in weights.values() if weight.format.kind}
    if not module_kinds:
        raise NibbleflowError(f"The recipe {provenance.recipe} quantizes nothing in this model.")
    quantization = Nvfp4(algorithm, list_exclusions(weights, dialect), dialect)
    modelopt_version = provenance.libraries.get("nvidia-modelopt")
    quantization_config, hf_quant_config = declare(
        quantization, module_kinds, {"name": "modelopt", "version": modelopt_version or "0"}
    )
    # The source's config.json is kept as it is, because older engines do not know transformers' newest keys.
    config = read_json(source, CONFIG) or {}
    config.pop(NAMED_WEIGHTS, None)
    config.pop("_name_or_path", None)  # often a path on the trainer's machine, which should not be published
    if isinstance(config.get("text_config"), dict):
        config["text_config"].pop("quantization_config", None)  # the source's
    _write_json(folder / CONFIG, config | {"quantization_config": quantization_config})
    if hf_quant_config:
        _write_json(folder / QUANT_CONFIG, hf_quant_config)
    copy_companions(source, folder)
    with ThreadPoolExecutor(1) as pool:
        manifest_job = pool.submit(lambda: build_manifest(files, provenance, known_hashes()))
        verify(folder)
    return write_manifest(folder, manifest_job.result())


def copy_companions(source: Path, folder: Path) -> None:
    """Copy the tokenizer, licence and other companion files, and give the shards the usual permissions."""
    copy_files(companion_files(list_folder(source)), source, folder)
    for shard in folder.glob("*.safetensors"):
        shutil.copymode(folder / CONFIG, shard)  # safetensors writes files that only their owner can read


def write_manifest(folder: Path, manifest: Manifest) -> Manifest:
    """Write the manifest into `folder`, and return it."""
    (folder / MANIFEST).write_bytes(manifest.to_bytes())
    return manifest


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
