"""Finds MODEL: a folder, NAME@ALIAS or NAME@VERSION in the store, an s3:// prefix, or a hub id."""

from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

from nibbleflow.checkpoint.description import COMPANIONS, CONFIG, QUANT_CONFIG
from nibbleflow.checkpoint.manifest import MANIFEST, Manifest, Provenance, build_manifest, parse_manifest
from nibbleflow.checkpoint.snapshot import Snapshot, fetch_snapshot, validate_config
from nibbleflow.errors import CheckpointError, NibbleflowError, UsageError
from nibbleflow.files.atomic import new_folder
from nibbleflow.files.shards import INDEX, shard_names, weight_files
from nibbleflow.options.common import HubOptions
from nibbleflow.registry.copies import copy_folder
from nibbleflow.registry.names import split_reference
from nibbleflow.registry.registry import Registry
from nibbleflow.registry.storage.interface import S3_SCHEME, Storage
from nibbleflow.registry.storage.location import open_storage
from nibbleflow.registry.transfer import download_checkpoint, download_files
from nibbleflow.settings import work_folder


def locate(
    model: str,
    store: str | None = None,
    hub: HubOptions | None = None,
    scratch: Path | None = None,
    *,
    any_architecture: bool = False,
) -> Snapshot:
    """An s3:// prefix is downloaded under `scratch`, if that is given, instead of being kept."""
    hub = hub or HubOptions()
    if not model or "\0" in model:
        raise UsageError("The model must be a folder, a hub id, an s3:// prefix or NAME@ALIAS.")
    if is_bucket(model):
        found = Snapshot(model, _from_bucket(model, scratch, any_architecture))
    elif (path := Path(model).expanduser()).is_dir():
        found = Snapshot(str(path.absolute()), path.absolute())
    elif path.exists():
        raise NibbleflowError(f"{model} is a file. Give the folder that holds config.json and the weights.")
    elif model.startswith(("/", ".", "~")) or model.count("/") > 1 or model.endswith("/"):
        raise NibbleflowError(f"{model}: no such folder.")
    elif "@" in model and "/" not in model:
        name, selector = split_reference(model)
        registry = Registry(store)
        manifest = registry.resolve(name, selector)
        found = Snapshot(f"{name}@{manifest.version}", registry.checkout(name, manifest))
    else:
        return fetch_snapshot(model, hub, any_architecture)
    if hub.revision:
        raise UsageError(f"--revision is for hub models, and {model} is not one.")
    return found


def is_bucket(model: str) -> bool:
    return model.lower().startswith(S3_SCHEME)


def download_partial(url: str, folder: Path) -> Path:
    """A prefix that holds only some of a model's tensors, and perhaps none of its other files."""
    storage = open_storage(url)
    sizes = _sizes(storage)
    described = (CONFIG, QUANT_CONFIG, INDEX, MANIFEST, *COMPANIONS)
    wanted = sorted(sizes.keys() & described | weight_files(sizes))
    if not wanted:
        raise NibbleflowError(f"{url} holds no safetensors file.")
    download_files(storage, {name: sizes[name] for name in wanted}, folder)
    return folder


def _from_bucket(url: str, scratch_folder: Path | None, any_architecture: bool) -> Path:
    storage = open_storage(url)
    if CONFIG not in (sizes := _sizes(storage)):
        raise NibbleflowError(f"{url} holds no {CONFIG}. Give the prefix of a model folder.")
    small = {name: sizes[name] for name in (CONFIG, QUANT_CONFIG, INDEX) if name in sizes}
    with TemporaryDirectory() as scratch:
        download_files(storage, small, Path(scratch))
        try:
            open_whole = validate_config(Path(scratch), any_architecture)
            wanted = [*small, *COMPANIONS, *shard_names(Path(scratch), sizes)]
        except CheckpointError as error:
            raise CheckpointError(url, error.faults) from None
    # Unlike a stored version, a prefix can be overwritten, so an earlier download is never trusted.
    with nullcontext(scratch_folder) if scratch_folder else work_folder() as work:
        folder = work / "download"
        if content := storage.read(MANIFEST):
            download_checkpoint(storage, "", manifest := parse_manifest(content, url), folder)
            return folder if scratch_folder else _keep(folder, manifest)
        sizes = {name: sizes[name] for name in wanted if name in sizes}
        with new_folder(folder, sum(sizes.values())) as draft:
            download_files(storage, sizes, draft)
        try:
            checkpoint = open_whole(folder)
        except CheckpointError as error:
            raise CheckpointError(url, error.faults) from None
        return folder if scratch_folder else _keep(folder, build_manifest(checkpoint, Provenance()))


def _sizes(storage: Storage) -> dict[str, int]:
    return {name: stored.size for name, stored in storage.files("").items()}


def _keep(folder: Path, manifest: Manifest) -> Path:
    """Named by content and replaced file by file, so another process that is using it is not disturbed."""
    kept = copy_folder(f"s3-{manifest.version}")
    kept.mkdir(parents=True, exist_ok=True)
    for path in folder.iterdir():
        path.replace(kept / path.name)
    return kept
