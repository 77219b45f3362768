"""Turns MODEL into a folder of full weights on this machine, merging it into its base if it is an adapter."""

from dataclasses import replace
from pathlib import Path

from nibbleflow.checkpoint.contents import companion_files
from nibbleflow.checkpoint.description import CONFIG, QUANT_CONFIG
from nibbleflow.checkpoint.lineage import Lineage
from nibbleflow.checkpoint.manifest import MANIFEST
from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.errors import NibbleflowError, UsageError
from nibbleflow.files.shards import INDEX
from nibbleflow.files.weight_files import weight_files
from nibbleflow.options.common import HubOptions
from nibbleflow.registry.adapters import AdapterOnBase, require_no_stray_adapter
from nibbleflow.registry.bucket import file_sizes
from nibbleflow.registry.locations import Location, find_location
from nibbleflow.registry.storage.interface import S3_SCHEME
from nibbleflow.registry.storage.location import open_storage
from nibbleflow.registry.transfer import download_files


def find_model(
    model: str,
    store: str | None,
    hub: HubOptions,
    base_model: str | None = None,
    base_revision: str | None = None,
) -> Location | AdapterOnBase:
    """Find a model, or an adapter and its base, without fetching any weights."""
    location = find_location(model, store, hub)
    if location.has_adapter and (base_model or not location.has_full_weights):
        return AdapterOnBase(location, store, hub, base_model, base_revision)
    require_no_stray_adapter(location)
    if base_model:
        raise UsageError(f"--base-model is for a LoRA adapter, and {model} is not one.")
    return location


def locate(
    model: str,
    store: str | None = None,
    hub: HubOptions | None = None,
    scratch: Path | None = None,
    base_model: str | None = None,
) -> Snapshot:
    """Return a local snapshot of a model, downloading it if need be.

    An s3:// prefix is downloaded under `scratch`, if that is given, instead of being kept as a local copy.
    """
    return find_model(model, store, hub or HubOptions(), base_model).fetch(scratch)


def locate_source(model: str, store: str | None, hub: HubOptions, base_model: str | None) -> Snapshot:
    """Locate a model to quantize, refusing one that cannot be quantized before its weights are fetched."""
    found = find_model(model, store, hub, base_model)
    found.read_configuration().summary.require_source(model)
    return found.fetch()


def locate_again(
    model: str, commit: str | None, lineage: Lineage | None, store: str | None, hub: HubOptions
) -> Snapshot:
    """Locate what an earlier snapshot held, at the same commits and on the same base."""
    hub = replace(hub, revision=commit)
    # A merged model that was put into the store has a lineage too, but another name than its adapter.
    if lineage and lineage.base and lineage.adapter and lineage.adapter.model == model:
        return find_model(model, store, hub, lineage.base.model, lineage.base.commit).fetch()
    return locate(model, store, hub)


def is_bucket(model: str) -> bool:
    """Return whether a location is an s3:// address."""
    return model.lower().startswith(S3_SCHEME)


def download_partial(url: str, folder: Path) -> Path:
    """Download a prefix that may hold only some of a model's tensors, and none of its other files."""
    storage = open_storage(url)
    sizes = file_sizes(storage)
    metadata_files = (CONFIG, QUANT_CONFIG, INDEX, MANIFEST, *companion_files(sizes))
    names = sorted((sizes.keys() & metadata_files) | weight_files(sizes))
    if not names:
        raise NibbleflowError(f"{url} holds no safetensors file.")
    download_files(storage, {name: sizes[name] for name in names}, folder)
    return folder
