"""The places that MODEL can name: a folder, a version in the store, an s3:// prefix or a hub repository."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from nibbleflow.checkpoint.adapter.config import ADAPTER_WEIGHTS, PICKLED_ADAPTER
from nibbleflow.checkpoint.any_model import open_model, summarize_model
from nibbleflow.checkpoint.contents import ADAPTER_CONFIG, companion_files, list_folder
from nibbleflow.checkpoint.description import CONFIG, QUANT_CONFIG, ModelSummary, read_config
from nibbleflow.checkpoint.lineage import Lineage
from nibbleflow.checkpoint.manifest import Manifest
from nibbleflow.checkpoint.snapshot import Snapshot, complete_snapshot, fetch_small_files
from nibbleflow.checkpoint.tokenizer import load_tokenizer, vocabulary_faults
from nibbleflow.checkpoint.trainer import TRAINER_STATE, is_from_trainer, latest_first
from nibbleflow.errors import CheckpointError, Fault, NibbleflowError, UsageError
from nibbleflow.files.shards import INDEX
from nibbleflow.files.weight_files import PICKLED_WEIGHTS, select_weights, weight_files
from nibbleflow.options.common import HubOptions
from nibbleflow.registry.bucket import download_model, file_sizes
from nibbleflow.registry.copies import copies_folder, is_whole
from nibbleflow.registry.names import split_reference
from nibbleflow.registry.registry import Registry, version_key
from nibbleflow.registry.storage.interface import S3_SCHEME
from nibbleflow.registry.storage.location import open_storage
from nibbleflow.registry.transfer import download_files
from nibbleflow.settings import home, work_folder

log = logging.getLogger(__name__)
TRAINER_TOKENIZER_REMEDY = (
    "A Trainer saves a tokenizer only if it is given one as processing_class. "
    "Save the model's fast tokenizer into that folder."
)


class Configuration(NamedTuple):
    """What is known of a model before its weights are fetched."""

    summary: ModelSummary
    config: dict[str, Any]


class Preview(NamedTuple):
    """What is known of a model's weights without downloading any."""

    name: str
    weight_bytes: int
    download_bytes: int = 0
    download_folder: Path | None = None
    snapshot: Snapshot | None = None  # set if the whole model is on this host


class Location(ABC):
    """A place that holds the files of a model or an adapter."""

    name: str
    files: Collection[str]
    commit: str | None = None
    lineage: Lineage | None = None
    is_local = False  # whether only this host can see it

    @property
    def has_full_weights(self) -> bool:
        shards = weight_files(self.files) - {ADAPTER_WEIGHTS}
        return bool(shards) or any(PICKLED_WEIGHTS.fullmatch(name) for name in self.files)

    @property
    def has_adapter_weights(self) -> bool:
        return ADAPTER_WEIGHTS in self.files or PICKLED_ADAPTER in self.files

    @property
    def has_adapter(self) -> bool:
        """Whether there is an adapter. A configuration that was left beside full weights is none."""
        return self.has_adapter_weights or (ADAPTER_CONFIG in self.files and not self.has_full_weights)

    def read_configuration(self) -> Configuration:
        """Accept or refuse the model from its configuration files and the names of its other files."""
        with self.opened([CONFIG, QUANT_CONFIG]) as folder:
            configuration = Configuration(summarize_model(folder), read_config(folder))
        if faults := vocabulary_faults(self.files):
            remedy = TRAINER_TOKENIZER_REMEDY if is_from_trainer(self.files) else ""
            raise CheckpointError(self.name, faults, remedy)
        return configuration

    def load_tokenizer(self) -> Tokenizer:
        """Load the model's tokenizer, without its weights."""
        with self.opened([CONFIG, *companion_files(self.files)]) as folder:
            return load_tokenizer(folder)

    @contextmanager
    def opened(self, names: Iterable[str]) -> Iterator[Path]:
        """Yield a local folder with those of `names` that exist, and report its faults as this place's."""
        with self._local_files([name for name in names if name in self.files]) as folder:
            try:
                yield folder
            except CheckpointError as error:
                where, faults, remedy = error.args
                raise CheckpointError(self.name if where == folder else where, faults, remedy) from None

    def checkpoints(self) -> Iterator[tuple[str, "Location"]]:
        """Yield a trainer's checkpoint-N subfolders by name, the latest first."""
        return iter(())

    def is_same_as(self, model: str, commit: str | None, lineage: Lineage | None) -> bool:
        """Say whether this surely holds what an earlier snapshot did. A folder or a prefix can change."""
        return False

    @abstractmethod
    def preview(self) -> Preview:
        """Say what `fetch` would download, and download no weights."""

    @abstractmethod
    def fetch(self, scratch: Path | None = None) -> Snapshot:
        """Return the full weights in a local folder. A prefix is downloaded under `scratch`, if given."""

    @abstractmethod
    @contextmanager
    def _local_files(self, names: list[str]) -> Iterator[Path]:
        """Yield a local folder that has these files."""


class FolderLocation(Location):
    """A folder on this machine."""

    is_local = True

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self.name = str(self._path)
        self.files = set(list_folder(path))

    def checkpoints(self) -> Iterator[tuple[str, Location]]:
        for name in latest_first(self.files):
            if (self._path / name).is_dir():
                yield name, FolderLocation(self._path / name)

    def preview(self) -> Preview:
        return Preview(self.name, open_model(self._path).size, snapshot=self.fetch())

    def fetch(self, scratch: Path | None = None) -> Snapshot:
        return Snapshot(self.name, self._path, lineage=self.lineage)

    @contextmanager
    def _local_files(self, names: list[str]) -> Iterator[Path]:
        yield self._path


class BucketLocation(Location):
    """An s3:// prefix."""

    def __init__(self, url: str) -> None:
        self.name = url
        self._storage = open_storage(url)
        self._sizes = file_sizes(self._storage)
        self.files = self._sizes.keys()

    def checkpoints(self) -> Iterator[tuple[str, Location]]:
        for name in latest_first(self._storage.folders("")):
            yield name, BucketLocation(f"{self.name.rstrip('/')}/{name}")

    def preview(self) -> Preview:
        with self.opened([INDEX]) as folder:
            shards = select_weights(folder, self.files).shards
        if missing := [Fault(name, "missing") for name in shards if name not in self.files]:
            raise CheckpointError(self.name, missing)
        weight_bytes = sum(self._sizes[name] for name in shards)
        other_bytes = sum(self._sizes.get(name, 0) for name in (CONFIG, INDEX, *companion_files(self.files)))
        return Preview(self.name, weight_bytes, weight_bytes + other_bytes, home())

    def fetch(self, scratch: Path | None = None) -> Snapshot:
        return Snapshot(self.name, download_model(self.name, scratch), lineage=self.lineage)

    @contextmanager
    def _local_files(self, names: list[str]) -> Iterator[Path]:
        with work_folder() as folder:
            download_files(self._storage, {name: self._sizes[name] for name in names}, folder)
            yield folder


class StoreLocation(Location):
    """A version in the store."""

    def __init__(self, reference: str, store: str | None) -> None:
        self._model, selector = split_reference(reference)
        self._registry = Registry(store)
        self._manifest = self._registry.resolve(self._model, selector)
        self.name = f"{self._model}@{self._manifest.version}"
        self.files = self._manifest.files.keys()
        if not self._manifest.provenance.recipe:  # or else the lineage is that of the version's source
            self.lineage = self._manifest.provenance.lineage

    def is_same_as(self, model: str, commit: str | None, lineage: Lineage | None) -> bool:
        return model == self.name

    def preview(self) -> Preview:
        return preview_version(self._registry, self._model, self._manifest)

    def fetch(self, scratch: Path | None = None) -> Snapshot:
        folder = self._registry.checkout(self._model, self._manifest)
        return Snapshot(self.name, folder, lineage=self.lineage)

    @contextmanager
    def _local_files(self, names: list[str]) -> Iterator[Path]:
        with work_folder() as folder:
            for name in names:
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(
                    self._registry.read_file(self._model, self._manifest, name) or b""
                )
            yield folder


class HubLocation(Location):
    """One commit of a repository on the hub."""

    def __init__(self, repo_id: str, hub: HubOptions) -> None:
        from nibbleflow.files.hub import HubRepository  # its client would delay the start of an engine

        self._repository = HubRepository(repo_id, hub)
        self.name = repo_id
        self.commit = self._repository.commit
        self.files = {name for name in self._repository.files if "/" not in name}
        self.files.update(companion_files(self._repository.files))

    @property
    def fetched(self) -> list[str]:
        """The files that have had to be downloaded so far."""
        return self._repository.fetched

    def is_same_as(self, model: str, commit: str | None, lineage: Lineage | None) -> bool:
        return (model, commit) == (self.name, self.commit) and not (lineage and lineage.adapter)

    def preview(self) -> Preview:
        repository = self._repository
        names = fetch_small_files(repository)
        download_bytes = repository.bytes_to_fetch(names)
        if not download_bytes:
            snapshot = Snapshot(self.name, repository.folder, self.commit)
            return Preview(self.name, open_model(repository.folder).size, snapshot=snapshot)
        weight_bytes = sum(repository.files[name].size or 0 for name in weight_files(names))
        return Preview(self.name, weight_bytes, download_bytes, repository.cache)

    def fetch(self, scratch: Path | None = None) -> Snapshot:
        return complete_snapshot(self._repository)

    @contextmanager
    def _local_files(self, names: list[str]) -> Iterator[Path]:
        if not names:  # the snapshot's folder would not exist
            raise CheckpointError(
                self.name, [Fault(ADAPTER_CONFIG if self.has_adapter else CONFIG, "missing")]
            )
        self._repository.ensure(names)
        yield self._repository.folder


def preview_version(registry: Registry, name: str, manifest: Manifest) -> Preview:
    """Say what a checkout of a version, or of a draft, would download."""
    reference = f"{name}@{manifest.version}"
    weight_bytes = sum(manifest.files[file].size for file in weight_files(manifest.files))
    folder = registry.storage.local_path(version_key(name, manifest.version))
    if not folder:
        folder = copies_folder() / manifest.version
        if not is_whole(folder, manifest.version):
            return Preview(reference, weight_bytes, manifest.size, home())
    return Preview(reference, weight_bytes, snapshot=Snapshot(reference, folder))


def find_location(model: str, store: str | None, hub: HubOptions) -> Location:
    """Find what MODEL names. A trainer's output without a final model stands for its latest checkpoint."""
    if not model or "\0" in model:
        raise UsageError("The model must be a folder, a hub id, an s3:// prefix or NAME@ALIAS.")
    location: Location
    if model.lower().startswith(S3_SCHEME):
        location = BucketLocation(model)
    elif (path := Path(model).expanduser()).is_dir():
        location = FolderLocation(path)
    elif path.exists():
        raise NibbleflowError(f"{model} is a file. Give the folder that holds config.json and the weights.")
    elif model.startswith(("/", ".", "~")) or model.count("/") > 1 or model.endswith("/"):
        raise NibbleflowError(f"{model}: no such folder.")
    elif "@" in model and "/" not in model:
        location = StoreLocation(model, store)
    else:
        return HubLocation(model, hub)
    if hub.revision:
        raise UsageError(f"--revision is for hub models, and {model} is not one.")
    if location.has_full_weights or location.has_adapter_weights:
        return location
    return _latest_checkpoint(location) or location


def _latest_checkpoint(output: Location) -> Location | None:
    """Choose the latest checkpoint that the trainer has finished writing, if there are any checkpoints."""
    unfinished = []
    for name, checkpoint in output.checkpoints():
        if TRAINER_STATE in checkpoint.files:
            choice = f"{output.name} has no final model, so its latest complete checkpoint is used: {name}"
            _log_once(logging.INFO, choice)
            checkpoint.lineage = Lineage(checkpoint=name)
            return checkpoint
        doubt = f"{checkpoint.name} is passed over: it has no {TRAINER_STATE}, so it may be incomplete"
        _log_once(logging.WARNING, doubt)
        unfinished.append(name)
    if unfinished:
        raise NibbleflowError(
            f"{output.name} has no final model, and none of its checkpoints has the {TRAINER_STATE} that "
            f"marks it complete. To use one anyway, name it, as in {output.name.rstrip('/')}/{unfinished[0]}."
        )
    return None


@cache
def _log_once(level: int, message: str) -> None:
    """Log a message only the first time, because a release looks for its source several times."""
    log.log(level, message)
