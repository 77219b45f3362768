"""Immutable versions of named models, with their results and aliases."""

import hashlib
import logging
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from nibbleflow.checkpoint.manifest import MANIFEST, Manifest, hash_mismatch, manifest_faults, parse_manifest
from nibbleflow.errors import CheckpointError, Fault, NibbleflowError, UnsupportedError
from nibbleflow.registry.aliases import Aliases
from nibbleflow.registry.copies import ensure_local_copy, local_copy_folder
from nibbleflow.registry.documents import Documents, content_key
from nibbleflow.registry.marks import DRAFT, PUSHED, UPLOAD, Marks
from nibbleflow.registry.names import VERSION, check_name, without_strays
from nibbleflow.registry.storage.interface import Upload
from nibbleflow.registry.storage.location import open_storage
from nibbleflow.registry.transfer import (
    DAMAGED_REMEDY,
    TransferPools,
    download_checkpoint,
    size_faults,
    transfer_pools,
)
from nibbleflow.settings import PRODUCTION, default_store

log = logging.getLogger(__name__)
NIGHTS = "nights"
NIGHT_ANSWERS = "nights/answers"
PARALLEL_READS = 16
MIN_COPY_BYTES = 1 << 20  # a smaller file is uploaded even if another version has it
# VERSION/FILE or VERSION/FOLDER/FILE. Anything else in the index of files is taken for damage.
INDEX_ENTRY = re.compile(rf"{VERSION.pattern}(/\w[\w .-]{{0,200}}){{1,2}}")


class Registry:
    """The models in one store, which is a folder or an S3 prefix."""

    def __init__(self, store: str | None = None) -> None:
        self.storage = open_storage(default_store() if store is None else store)
        self.url = self.storage.url("")

    def names(self) -> list[str]:
        """List the names of the stored models."""
        return without_strays(self.storage.folders("models"), self.storage.url("models"))

    def require_writable(self, name: str) -> None:
        """Raise NibbleflowError unless a model can be stored and promoted safely."""
        self.storage.require_writable(model_key(name))

    def require_name(self, name: str) -> None:
        """Raise NibbleflowError if the store has nothing under this model name."""
        if not self.storage.folders(model_key(name)):
            raise NibbleflowError(f"{name} is not in the store {self.url}. See `nibbleflow list`.")

    def versions(self, name: str) -> list[Manifest]:
        """List the manifests of a model's versions. A version exists once its manifest does.

        One whose manifest cannot be read is left out, with a warning.
        """
        versions = filter(VERSION.fullmatch, self.storage.folders(model_key(name, "versions")))
        with ThreadPoolExecutor(PARALLEL_READS) as pool:
            manifests = pool.map(partial(self._read_manifest_or_warn, name), versions)
            return [manifest for manifest in manifests if manifest]

    def read_manifest(self, name: str, version: str) -> Manifest | None:
        """Return a version's manifest, or None if it has none. Raise if it is damaged or too new."""
        prefix = version_key(name, version)
        content = self.storage.read(f"{prefix}/{MANIFEST}")
        if content is None:
            return None
        manifest = parse_manifest(content, self.storage.url(prefix))
        if manifest.version != version:
            raise CheckpointError(self.storage.url(prefix), [Fault(MANIFEST, "describes another version")])
        return manifest

    def aliases(self, name: str) -> Aliases:
        """Return a model's aliases."""
        return Aliases(self.storage, name)

    def documents(self, name: str, kind: str) -> Documents:
        """Return a model's records of one kind, such as its builds or evaluations."""
        return Documents(self.storage, model_key(name, kind))

    def results(self, name: str, version: str) -> Documents:
        """Return the gate's results for one version."""
        return self.documents(name, f"results/{version}")

    def marks(self, name: str, version: str) -> Marks:
        """Return the marks by which a version's writers and gc avoid each other."""
        return Marks(self.storage, model_key(name, "marks", version))

    def resolve(self, name: str, selector: str) -> Manifest:
        """Return the manifest that `selector`, a version or an alias, names. Raise if there is none."""
        move = None if VERSION.fullmatch(selector) else self.aliases(name).current(selector)
        version = move.version if move else selector
        manifest = self.read_manifest(name, version) if VERSION.fullmatch(version) else None
        if manifest is None:
            raise NibbleflowError(f"{name}@{version} is not in the store {self.url}. See `nibbleflow list`.")
        return manifest

    def location(self, name: str, version: str) -> str:
        """Return the address of a version's files."""
        return self.storage.url(version_key(name, version))

    def push(self, folder: Path, name: str, manifest: Manifest, resend: bool = False) -> None:
        """Store a folder as the version that its manifest describes. Pushing it again repairs its files.

        `resend` also uploads the files that the store seems to hold.
        """
        self.require_writable(name)
        with self.marks(name, manifest.version).pinned():
            self._upload(folder, name, manifest, resend)
            self._write_manifest(name, manifest)

    def upload_draft(self, folder: Path, name: str, manifest: Manifest, resend: bool = False) -> None:
        """Store a version's files without its manifest. `publish` makes them a version.

        They are safe from gc for a day, or until `end_draft`.
        """
        marks = self.marks(name, manifest.version)
        with marks.pinned():
            marks.put(DRAFT)
            self._upload(folder, name, manifest, resend)

    def resume_draft(self, name: str, manifest: Manifest) -> None:
        """Pin an earlier draft again, and raise unless all of its files are there with the right hashes."""
        marks = self.marks(name, manifest.version)
        with marks.pinned():
            marks.put(DRAFT)
        self.require_complete(name, manifest)
        if faults := manifest_faults(self.checkout(name, manifest), manifest.files):
            raise CheckpointError(self.location(name, manifest.version), faults)

    def publish(self, name: str, manifest: Manifest) -> None:
        """Make an uploaded draft a version, by storing its manifest."""
        with self.marks(name, manifest.version).pinned():
            self._write_manifest(name, manifest)

    def end_draft(self, name: str, version: str) -> None:
        """Remove the pin that keeps a draft safe from gc."""
        self.marks(name, version).remove(DRAFT)

    def require_complete(self, name: str, manifest: Manifest) -> None:
        """Raise CheckpointError if a stored file is missing or has the wrong size. No hash is checked."""
        if faults := size_faults(self.storage, version_key(name, manifest.version), manifest):
            raise CheckpointError(self.location(name, manifest.version), faults, DAMAGED_REMEDY)

    def pull(self, name: str, manifest: Manifest, out: Path) -> None:
        """Download a version into the new folder `out`, checking every hash."""
        download_checkpoint(self.storage, version_key(name, manifest.version), manifest, out)

    def checkout(self, name: str, manifest: Manifest) -> Path:
        """Return a local folder that holds the version. Loading it checks it against its manifest."""
        prefix = version_key(name, manifest.version)
        return self.storage.local_path(prefix) or ensure_local_copy(self.storage, prefix, manifest)

    def keep_as_copy(self, folder: Path, manifest: Manifest) -> None:
        """Take over a folder that has been uploaded, to save a later checkout its download.

        The folder is moved or deleted.
        """
        if not self.storage.local_path(""):
            with suppress(OSError):  # there is a copy already
                folder.rename(local_copy_folder(manifest.version))
        shutil.rmtree(folder, ignore_errors=True)

    def read_file(self, name: str, manifest: Manifest, file: str) -> bytes | None:
        """Return one file's content after checking its hash, or None if the version has no such file."""
        if file not in manifest.files:
            return None
        content = self.storage.read(f"{version_key(name, manifest.version)}/{file}") or b""
        if hashlib.sha256(content).hexdigest() != manifest.files[file].sha256:
            raise CheckpointError(
                self.location(name, manifest.version), [hash_mismatch(file)], DAMAGED_REMEDY
            )
        return content

    def _upload(self, folder: Path, name: str, manifest: Manifest, resend: bool) -> None:
        largest_first = sorted(manifest.files, key=lambda file: -manifest.files[file].size)
        with transfer_pools("Pushing", manifest.size) as pools:
            upload_file = partial(self._upload_file, folder, name, manifest, resend, pools)
            list(pools.files.map(upload_file, largest_first))

    def _upload_file(
        self, folder: Path, name: str, manifest: Manifest, resend: bool, pools: TransferPools, file: str
    ) -> None:
        """Store one file, unless it is there already. In S3, an equal file of another version is copied."""
        storage = self.storage
        record = manifest.files[file]
        key = f"{version_key(name, manifest.version)}/{file}"
        index_key = model_key(name, "files", record.sha256)  # holds VERSION/FILE of a file with this content
        may_copy = record.size >= MIN_COPY_BYTES and not storage.local_path("")
        duplicate = ""
        if may_copy and not resend:
            duplicate = (storage.read(index_key) or b"").decode(errors="replace")
        if not resend and storage.has_file(key, record):
            pools.progress(record.size)
            return
        has_duplicate = INDEX_ENTRY.fullmatch(duplicate)
        if has_duplicate and storage.copy(model_key(name, "versions", duplicate), key, record):
            pools.progress(record.size)
        else:
            resume_key = f"{self.marks(name, manifest.version).root}/{UPLOAD}{content_key(file)}"
            storage.upload(key, Upload(folder / file, record, resume_key, pools.parts, pools.progress))
        if may_copy:
            storage.write(index_key, f"{manifest.version}/{file}".encode())

    def _write_manifest(self, name: str, manifest: Manifest) -> None:
        """Turn uploaded files into a version. An earlier manifest stays, unless it is damaged."""
        self.require_complete(name, manifest)
        key = f"{version_key(name, manifest.version)}/{MANIFEST}"
        if self.storage.create(key, manifest.to_bytes()):
            return
        self.marks(name, manifest.version).put(PUSHED)  # so that gc counts its age from now
        with suppress(CheckpointError):
            stored = self.read_manifest(name, manifest.version)
            if stored and stored.files == manifest.files and stored.weight_version == manifest.weight_version:
                return
        self.storage.write(key, manifest.to_bytes())  # over a damaged one

    def _read_manifest_or_warn(self, name: str, version: str) -> Manifest | None:
        try:
            return self.read_manifest(name, version)
        except (CheckpointError, UnsupportedError, PermissionError) as error:
            log.warning("%s@%s is passed over. %s", name, version, " ".join(str(error).split()))
            return None


def model_key(name: str, *parts: str) -> str:
    """Return the storage key of something that belongs to a model."""
    return "/".join(["models", check_name(name), *parts])


def trend_name(alias: str) -> str:
    """Return the name of an alias's trend page, which is kept among the model's nights."""
    return "trend" if alias == PRODUCTION else f"trend-{alias}"


def version_key(name: str, version: str) -> str:
    """Return the storage prefix of a version's files."""
    return model_key(name, "versions", version)
