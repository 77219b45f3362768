"""Finds MODEL: a folder, NAME@ALIAS or NAME@VERSION in the store, an s3:// prefix, or a hub id."""

from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

from nibbleflow.checkpoint.any_model import open_model, summarize_model
from nibbleflow.checkpoint.description import COMPANION_FILES, CONFIG, QUANT_CONFIG
from nibbleflow.checkpoint.manifest import MANIFEST, Manifest, Provenance, build_manifest, parse_manifest
from nibbleflow.checkpoint.snapshot import Snapshot, fetch_snapshot
from nibbleflow.errors import CheckpointError, NibbleflowError, UsageError
from nibbleflow.files.atomic import new_folder
from nibbleflow.files.shards import INDEX, shard_names, weight_files
from nibbleflow.options.common import HubOptions
from nibbleflow.registry.copies import local_copy_folder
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
) -> Snapshot:
    """Return a local snapshot of a model, downloading it if need be.

    An s3:// prefix is downloaded under `scratch`, if that is given, instead of being kept as a local copy.
    """
    hub = hub or HubOptions()
    if not model or "\0" in model:
        raise UsageError("The model must be a folder, a hub id, an s3:// prefix or NAME@ALIAS.")
    if is_bucket(model):
        snapshot = Snapshot(model, _from_bucket(model, scratch))
    elif (path := Path(model).expanduser()).is_dir():
        snapshot = Snapshot(str(path.absolute()), path.absolute())
    elif path.exists():
        raise NibbleflowError(f"{model} is a file. Give the folder that holds config.json and the weights.")
    elif model.startswith(("/", ".", "~")) or model.count("/") > 1 or model.endswith("/"):
        raise NibbleflowError(f"{model}: no such folder.")
    elif "@" in model and "/" not in model:
        name, selector = split_reference(model)
        registry = Registry(store)
        manifest = registry.resolve(name, selector)
        snapshot = Snapshot(f"{name}@{manifest.version}", registry.checkout(name, manifest))
    else:
        return fetch_snapshot(model, hub)
    if hub.revision:
        raise UsageError(f"--revision is for hub models, and {model} is not one.")
    return snapshot


def is_bucket(model: str) -> bool:
    """Return whether a location is an s3:// address."""
    return model.lower().startswith(S3_SCHEME)


def download_partial(url: str, folder: Path) -> Path:
    """Download a prefix that may hold only some of a model's tensors, and none of its other files."""
    storage = open_storage(url)
    sizes = _file_sizes(storage)
    metadata_files = (CONFIG, QUANT_CONFIG, INDEX, MANIFEST, *COMPANION_FILES)
    names = sorted((sizes.keys() & metadata_files) | weight_files(sizes))
    if not names:
        raise NibbleflowError(f"{url} holds no safetensors file.")
    download_files(storage, {name: sizes[name] for name in names}, folder)
    return folder


def _from_bucket(url: str, scratch: Path | None) -> Path:
    """Download the model under a prefix. Its configuration is validated before any weights are fetched."""
    storage = open_storage(url)
    sizes = _file_sizes(storage)
    if CONFIG not in sizes:
        raise NibbleflowError(f"{url} holds no {CONFIG}. Give the prefix of a model folder.")
    config_sizes = {name: sizes[name] for name in (CONFIG, QUANT_CONFIG, INDEX) if name in sizes}
    with TemporaryDirectory() as temporary:
        config_folder = Path(temporary)
        download_files(storage, config_sizes, config_folder)
        try:
            summarize_model(config_folder)
            names = [*config_sizes, *COMPANION_FILES, *shard_names(config_folder, sizes)]
        except CheckpointError as error:
            raise CheckpointError(url, error.faults) from None

    # Unlike a stored version, a prefix can be overwritten, so an earlier download is never trusted.
    download_context = nullcontext(scratch) if scratch else work_folder()
    with download_context as parent:
        folder = parent / "download"
        if content := storage.read(MANIFEST):
            manifest = parse_manifest(content, url)
            download_checkpoint(storage, "", manifest, folder)
            return folder if scratch else _keep_as_local_copy(folder, manifest)
        model_sizes = {name: sizes[name] for name in names if name in sizes}
        with new_folder(folder, sum(model_sizes.values())) as draft:
            download_files(storage, model_sizes, draft)
        try:
            checkpoint = open_model(folder)
        except CheckpointError as error:
            raise CheckpointError(url, error.faults) from None
        return folder if scratch else _keep_as_local_copy(folder, build_manifest(checkpoint, Provenance()))


def _file_sizes(storage: Storage) -> dict[str, int]:
    return {name: stored.size for name, stored in storage.files("").items()}


def _keep_as_local_copy(folder: Path, manifest: Manifest) -> Path:
    """Move a download among the local copies, and return its new folder.

    The copy is named by content and replaced file by file, so another process that uses it is not disturbed.
    """
    copy = local_copy_folder(f"s3-{manifest.version}")
    copy.mkdir(parents=True, exist_ok=True)
    for path in folder.iterdir():
        path.replace(copy / path.name)
    return copy
