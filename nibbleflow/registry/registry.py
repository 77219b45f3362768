"""Immutable versions of named models, with their results and aliases."""

import hashlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from nibbleflow.checkpoint.manifest import MANIFEST, Manifest, hash_mismatch, manifest_faults, parse_manifest
from nibbleflow.errors import CheckpointError, Fault, NibbleflowError
from nibbleflow.registry.aliases import Aliases
from nibbleflow.registry.copies import copy_folder, copy_of
from nibbleflow.registry.documents import Documents, content_key
from nibbleflow.registry.marks import DRAFT, PUSHED, UPLOAD, Marks
from nibbleflow.registry.names import VERSION, check_name
from nibbleflow.registry.storage.interface import Upload
from nibbleflow.registry.storage.location import open_storage
from nibbleflow.registry.transfer import DAMAGED, Transfer, download_checkpoint, size_faults, transfer
from nibbleflow.settings import default_store

PARALLEL_READS = 16
WORTH_COPYING = 1 << 20


class Registry:
    def __init__(self, store: str | None = None) -> None:
        self.storage = open_storage(default_store() if store is None else store)
        self.url = self.storage.url("")

    def names(self) -> list[str]:
        return self.storage.folders("models")

    def require_name(self, name: str) -> None:
        if not self.storage.folders(model_key(name)):
            raise NibbleflowError(f"{name} is not in the store {self.url}. See `nibbleflow list`.")

    def versions(self, name: str) -> list[Manifest]:
        """A version exists once its manifest does."""
        begun = filter(VERSION.fullmatch, self.storage.folders(model_key(name, "versions")))
        with ThreadPoolExecutor(PARALLEL_READS) as pool:
            return list(filter(None, pool.map(partial(self._manifest, name), begun)))

    def aliases(self, name: str) -> Aliases:
        return Aliases(self.storage, name)

    def documents(self, name: str, kind: str) -> Documents:
        return Documents(self.storage, model_key(name, kind))

    def results(self, name: str, version: str) -> Documents:
        return self.documents(name, f"results/{version}")

    def marks(self, name: str, version: str) -> Marks:
        return Marks(self.storage, model_key(name, "marks", version))

    def resolve(self, name: str, selector: str) -> Manifest:
        """`selector` is a version or an alias."""
        move = None if VERSION.fullmatch(selector) else self.aliases(name).current(selector)
        version = move.version if move else selector
        if not VERSION.fullmatch(version) or (manifest := self._manifest(name, version)) is None:
            raise NibbleflowError(f"{name}@{version} is not in the store {self.url}. See `nibbleflow list`.")
        return manifest

    def location(self, name: str, version: str) -> str:
        return self.storage.url(version_key(name, version))

    def push(self, folder: Path, name: str, manifest: Manifest, resend: bool = False) -> None:
        """`manifest` must be true of `folder`. Pushing a version again mends its stored files."""
        with self.marks(name, manifest.version).pinned():
            self._upload(folder, name, manifest, resend)
            self._seal(name, manifest)

    def upload_draft(self, folder: Path, name: str, manifest: Manifest, resend: bool = False) -> None:
        """The files alone, which gc leaves for a day or until `end_draft`. `publish` makes them a version."""
        with (marks := self.marks(name, manifest.version)).pinned():
            marks.put(DRAFT)
            self._upload(folder, name, manifest, resend)

    def resume_draft(self, name: str, manifest: Manifest) -> None:
        """Raises unless the files are all there, with their hashes."""
        with (marks := self.marks(name, manifest.version)).pinned():
            marks.put(DRAFT)
        self.require_whole(name, manifest)
        if faults := manifest_faults(self.checkout(name, manifest), manifest.files):
            raise CheckpointError(self.location(name, manifest.version), faults)

    def publish(self, name: str, manifest: Manifest) -> None:
        with self.marks(name, manifest.version).pinned():
            self._seal(name, manifest)

    def end_draft(self, name: str, version: str) -> None:
        self.marks(name, version).remove(DRAFT)

    def require_whole(self, name: str, manifest: Manifest) -> None:
        """By the files' sizes, which is quick."""
        if faults := size_faults(self.storage, version_key(name, manifest.version), manifest):
            raise CheckpointError(self.location(name, manifest.version), faults, DAMAGED)

    def pull(self, name: str, manifest: Manifest, out: Path) -> None:
        download_checkpoint(self.storage, version_key(name, manifest.version), manifest, out)

    def checkout(self, name: str, manifest: Manifest) -> Path:
        """A folder on this machine that holds the version. Loading it checks it against its manifest."""
        prefix = version_key(name, manifest.version)
        return self.storage.local_path(prefix) or copy_of(self.storage, prefix, manifest)

    def keep_as_copy(self, folder: Path, manifest: Manifest) -> None:
        """Takes a folder that has been uploaded, to save a later checkout its download."""
        if not self.storage.local_path(""):
            with suppress(OSError):  # there is a copy already
                folder.rename(copy_folder(manifest.version))
        shutil.rmtree(folder, ignore_errors=True)

    def read_file(self, name: str, manifest: Manifest, file: str) -> bytes | None:
        """None if the version has no such file."""
        if file not in manifest.files:
            return None
        content = self.storage.read(f"{version_key(name, manifest.version)}/{file}") or b""
        if hashlib.sha256(content).hexdigest() != manifest.files[file].sha256:
            raise CheckpointError(self.location(name, manifest.version), [hash_mismatch(file)], DAMAGED)
        return content

    def _upload(self, folder: Path, name: str, manifest: Manifest, resend: bool) -> None:
        with transfer("Pushing", manifest.size) as work:
            send = partial(self._upload_file, folder, name, manifest, resend, work)
            list(work.files.map(send, sorted(manifest.files, key=lambda file: -manifest.files[file].size)))

    def _upload_file(
        self, folder: Path, name: str, manifest: Manifest, resend: bool, work: Transfer, file: str
    ) -> None:
        storage = self.storage
        record = manifest.files[file]
        key = f"{version_key(name, manifest.version)}/{file}"
        twin_note = model_key(name, "files", record.sha256)
        may_copy = record.size >= WORTH_COPYING and not storage.local_path("")
        twin = (storage.read(twin_note) or b"").decode(errors="replace") if may_copy and not resend else ""
        if not resend and storage.holds(key, record):
            work.progress(record.size)
            return
        if twin and storage.copy(model_key(name, "versions", twin), key, record):
            work.progress(record.size)
        else:
            note = f"{self.marks(name, manifest.version).root}/{UPLOAD}{content_key(file)}"
            storage.upload(key, Upload(folder / file, record, note, work.parts, work.progress))
        if may_copy:
            storage.write(twin_note, f"{manifest.version}/{file}".encode())

    def _seal(self, name: str, manifest: Manifest) -> None:
        self.require_whole(name, manifest)
        key = f"{version_key(name, manifest.version)}/{MANIFEST}"
        if self.storage.create(key, manifest.to_bytes()):
            return
        self.marks(name, manifest.version).put(PUSHED)  # so that gc counts its age from now
        with suppress(CheckpointError):
            stored = self._manifest(name, manifest.version)
            if stored and (stored.files, stored.weight_version) == (manifest.files, manifest.weight_version):
                return
        self.storage.write(key, manifest.to_bytes())  # over a damaged one

    def _manifest(self, name: str, version: str) -> Manifest | None:
        prefix = version_key(name, version)
        if (content := self.storage.read(f"{prefix}/{MANIFEST}")) is None:
            return None
        manifest = parse_manifest(content, self.storage.url(prefix))
        if manifest.version != version:
            raise CheckpointError(self.storage.url(prefix), [Fault(MANIFEST, "describes another version")])
        return manifest


def model_key(name: str, *parts: str) -> str:
    return "/".join(["models", check_name(name), *parts])


def version_key(name: str, version: str) -> str:
    return model_key(name, "versions", version)
