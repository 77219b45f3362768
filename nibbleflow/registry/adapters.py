"""Finds a LoRA adapter's base, and keeps the two merged among this machine's local copies."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tokenizers import Tokenizer

from nibbleflow.checkpoint.adapter.companions import copy_companions, require_readable_tokenizer
from nibbleflow.checkpoint.adapter.config import ADAPTER_WEIGHTS, read_adapter_config
from nibbleflow.checkpoint.contents import (
    ADAPTER_CONFIG,
    VOCABULARIES,
    companion_files,
    copy_files,
    essential_files,
    matching,
)
from nibbleflow.checkpoint.description import CONFIG
from nibbleflow.checkpoint.folder import open_weights
from nibbleflow.checkpoint.lineage import Lineage, Origin
from nibbleflow.checkpoint.manifest import MANIFEST, content_version, manifest_faults, read_manifest
from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.errors import CheckpointError, NibbleflowError, UnreachableError, UsageError
from nibbleflow.files.atomic import resumable_folder
from nibbleflow.files.code_identity import quantizer_identity
from nibbleflow.files.hashing import hash_files
from nibbleflow.files.shards import INDEX
from nibbleflow.options.common import HubOptions
from nibbleflow.registry.copies import local_copy_folder
from nibbleflow.registry.documents import content_key
from nibbleflow.registry.locations import Configuration, HubLocation, Location, Preview, find_location

if TYPE_CHECKING:
    from nibbleflow.checkpoint.adapter.plan import MergePlan

log = logging.getLogger(__name__)
BASE_REMEDY = "Name the 16-bit model that the adapter was trained on with --base-model."


class AdapterOnBase:
    """An adapter and its base, which together stand for the merged model."""

    def __init__(
        self,
        adapter: Location,
        store: str | None,
        hub: HubOptions,
        base_model: str | None,
        base_revision: str | None,
    ) -> None:
        self._adapter = adapter
        self._own_files = [ADAPTER_CONFIG, ADAPTER_WEIGHTS, *companion_files(adapter.files)]
        with adapter.opened([ADAPTER_CONFIG]) as folder:
            self._config = read_adapter_config(folder, adapter.files, adapter.name)
        require_readable_tokenizer(adapter.files, adapter.name)
        recorded = self._config.base_model_name_or_path
        name = base_model or recorded
        if not name:
            raise NibbleflowError(f"The adapter {adapter.name} does not name its base. {BASE_REMEDY}")
        base_hub = replace(
            hub, revision=base_revision or (self._config.revision if name == recorded else None)
        )
        with self._base_errors(name):
            if isinstance(adapter, HubLocation) and not base_model:
                # A stranger's file must not point at this machine's folders, or at a bucket.
                self._base: Location = HubLocation(name, base_hub)
            else:
                self._base = find_location(name, store, base_hub)
            if self._base.has_adapter and not (self._base.name == adapter.name and adapter.has_full_weights):
                raise NibbleflowError("It holds an adapter itself.")
            self._base_configuration = self._base.read_configuration()
            self._base_configuration.summary.require_source(name)

    @property
    def is_local(self) -> bool:
        """Whether only this host can merge them."""
        return self._adapter.is_local or self._base.is_local

    def read_configuration(self) -> Configuration:
        """Describe the merged model without the base's weights, refusing an adapter that does not fit."""
        with self._adapter.opened(self._own_files) as folder:
            config = self._plan(folder).config
        return Configuration(replace(self._base_configuration.summary, quantization=None), config)

    def load_tokenizer(self) -> Tokenizer:
        """Load the adapter's tokenizer if it has one, and else the base's."""
        has_own = matching(self._adapter.files, VOCABULARIES)
        return (self._adapter if has_own else self._base).load_tokenizer()

    def is_same_as(self, model: str, commit: str | None, lineage: Lineage | None) -> bool:
        """Say whether an earlier snapshot was surely this adapter merged into this base."""
        if not (lineage and lineage.adapter and lineage.base):
            return False
        with self._adapter.opened(self._own_files) as folder:
            if self._adapter_version(folder) != lineage.adapter.version:
                return False
        if self._base.is_same_as(lineage.base.model, lineage.base.commit, None):
            return True
        base = self._base.preview().snapshot
        return base is not None and _base_version(base.path) == lineage.base.version

    def preview(self) -> Preview:
        """Say what `fetch` would download of the base. The adapter has been read for its checks already."""
        base = self._base.preview()
        return base._replace(name=f"{self._adapter.name} merged into {base.name}", snapshot=None)

    def fetch(self, scratch: Path | None = None) -> Snapshot:
        """Return the merged model, which is written unless this machine has it already."""
        adapter = self._adapter
        with adapter.opened(self._own_files) as folder:
            plan = self._plan(folder)
            base = self._base.fetch(scratch)
            versions = (self._adapter_version(folder), _base_version(base.path))
            merged = local_copy_folder(f"merged-{content_key(*versions, quantizer_identity())}")
            if not _is_intact(merged):
                log.info("Merging the adapter %s into %s", adapter.name, base.model)
                _write(folder, base.path, plan, merged)
        lineage = Lineage(
            checkpoint=adapter.lineage.checkpoint if adapter.lineage else None,
            adapter=Origin(model=adapter.name, commit=adapter.commit, version=versions[0]),
            base=Origin(model=base.model, commit=base.commit, version=versions[1]),
        )
        fetched = {*base.fetched, *(adapter.fetched if isinstance(adapter, HubLocation) else ())}
        return Snapshot(adapter.name, merged, adapter.commit, tuple(sorted(fetched)), lineage)

    def fetch_unmerged(self, scratch: Path) -> tuple[Path, Path] | None:
        """Return a folder that is the merged model but for the values of its weights, and the adapter's.

        Both are made under `scratch`, and the first only links to the base's shards. Return None if the
        merge would change more than values, as it does for a larger vocabulary or a quantized base.
        """
        adapter = scratch / "adapter"
        adapter.mkdir()
        with self._adapter.opened(self._own_files) as folder:  # a trainer may soon save over it
            copy_files(set(self._own_files).intersection(self._adapter.files), folder, adapter)
        if self._plan(adapter).config != self._base_configuration.config:
            return None
        base = self._base.fetch().path  # kept, since the next adapter has the same base
        model = scratch / "unmerged"
        model.mkdir()
        shards = [shard.name for shard in open_weights(base).shards]
        for name in (CONFIG, INDEX, *shards):
            if (base / name).exists():
                (model / name).symlink_to((base / name).absolute())
        copy_companions(adapter, base, model)
        if manifest := read_manifest(base):
            files = {name: record for name, record in manifest.files.items() if name in shards}
            (model / MANIFEST).write_bytes(manifest.model_copy(update={"files": files}).to_bytes())
        return model, adapter

    def _adapter_version(self, folder: Path) -> str:
        return content_version(hash_files(folder, set(self._own_files).intersection(self._adapter.files)))

    def _plan(self, folder: Path) -> "MergePlan":
        from nibbleflow.checkpoint.adapter.plan import plan_merge  # imports torch and transformers

        try:
            return plan_merge(folder, self._config, self._base_configuration.config)
        except CheckpointError as error:
            remedy = f"It was checked as an adapter of {self._base.name}."
            raise CheckpointError(self._adapter.name, error.faults, remedy) from None

    @contextmanager
    def _base_errors(self, name: str) -> Iterator[None]:
        """Say that an error concerns the base, which the user may never have named."""
        try:
            yield
        except UnreachableError:
            raise
        except NibbleflowError as error:
            raise NibbleflowError(
                f"{name}, the base of {self._adapter.name}, cannot be used. {error}\n{BASE_REMEDY}"
            ) from None


def require_no_stray_adapter(location: Location) -> None:
    """Refuse full weights that have an adapter beside them, since nothing says whether they include it."""
    if location.has_adapter:
        raise NibbleflowError(
            f"{location.name} holds both full weights and an adapter, which may or may not be merged into "
            f"them. To merge it, give --base-model {location.name}, or the base that it was trained on. "
            "To use the weights as they are, give a folder without the adapter's files."
        )


def _base_version(folder: Path) -> str:
    return content_version(hash_files(folder, essential_files(folder)))


def _is_intact(merged: Path) -> bool:
    """Say whether an earlier merge can be reused. A damaged one is removed."""
    if not merged.exists():
        return False
    with suppress(CheckpointError):
        manifest = read_manifest(merged)
        if manifest and not manifest_faults(merged, manifest.files):
            return True
    shutil.rmtree(merged, ignore_errors=True)
    return False


def _write(adapter: Path, base: Path, plan: "MergePlan", merged: Path) -> None:
    from nibbleflow.checkpoint.adapter.merge import write_merged

    try:
        with resumable_folder(merged, should_keep=lambda _: False, wait=True) as draft:
            for leftover in draft.rglob("*"):  # of a merge that was killed
                if leftover.is_file():
                    leftover.unlink()
            try:
                write_merged(adapter, base, plan, draft)
            except CheckpointError as error:
                where, faults, remedy = error.args
                raise CheckpointError(
                    "The merged model" if where == draft else where, faults, remedy
                ) from None
    except UsageError:
        if not _is_intact(merged):  # or else another process got there first
            raise
