"""Downloads a model from an s3:// prefix, which need not be in a store."""

import logging
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

from nibbleflow.checkpoint.any_model import open_model, summarize_model
from nibbleflow.checkpoint.contents import TEMPLATE_FOLDER, companion_files, list_folder
from nibbleflow.checkpoint.description import CONFIG, QUANT_CONFIG
from nibbleflow.checkpoint.manifest import MANIFEST, Manifest, Provenance, build_manifest, parse_manifest
from nibbleflow.errors import CheckpointError, NibbleflowError
from nibbleflow.files.atomic import new_folder
from nibbleflow.files.shards import INDEX
from nibbleflow.files.weight_files import select_weights
from nibbleflow.registry.copies import local_copy_folder
from nibbleflow.registry.storage.interface import Storage
from nibbleflow.registry.storage.location import open_storage
from nibbleflow.registry.transfer import download_checkpoint, download_files
from nibbleflow.settings import work_folder

log = logging.getLogger(__name__)


def download_model(url: str, scratch: Path | None) -> Path:
    """Download the model under a prefix. Its configuration is validated before any weights are fetched."""
    storage = open_storage(url)
    sizes = file_sizes(storage)
    if CONFIG not in sizes:
        raise NibbleflowError(f"{url} holds no {CONFIG}. Give the prefix of a model folder.")
    config_sizes = {name: sizes[name] for name in (CONFIG, QUANT_CONFIG, INDEX) if name in sizes}
    with TemporaryDirectory() as temporary:
        config_folder = Path(temporary)
        download_files(storage, config_sizes, config_folder)
        try:
            summarize_model(config_folder)
            selection = select_weights(config_folder, sizes)
        except CheckpointError as error:
            raise CheckpointError(url, error.faults) from None
    for warning in selection.warnings:
        log.warning("%s: %s", url, warning)
    names = [*config_sizes, *companion_files(sizes), *selection.shards]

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


def file_sizes(storage: Storage) -> dict[str, int]:
    """List the sizes of the files directly under a prefix, and of its named chat templates."""
    templates = storage.files(TEMPLATE_FOLDER)
    objects = storage.files("") | {f"{TEMPLATE_FOLDER}/{name}": stored for name, stored in templates.items()}
    return {name: stored.size for name, stored in objects.items()}


def _keep_as_local_copy(folder: Path, manifest: Manifest) -> Path:
    """Move a download among the local copies, and return its new folder.

    The copy is named by content and replaced file by file, so another process that uses it is not disturbed.
    """
    copy = local_copy_folder(f"s3-{manifest.version}")
    copy.mkdir(parents=True, exist_ok=True)
    for name in list_folder(folder):
        if (folder / name).is_file():
            (copy / name).parent.mkdir(exist_ok=True)
            (folder / name).replace(copy / name)
    return copy
