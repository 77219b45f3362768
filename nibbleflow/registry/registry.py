"""Immutable versions of named models, with their results and aliases."""

import json
import shutil
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from uuid import uuid4

from nibbleflow.checkpoint.manifest import MANIFEST, Manifest, manifest_faults, parse_manifest
from nibbleflow.errors import CheckpointError, NibbleflowError, UsageError
from nibbleflow.registry.aliases import Aliases, Move
from nibbleflow.registry.names import VERSION, check_name
from nibbleflow.registry.storage import Storage, open_storage
from nibbleflow.registry.transfer import download_checkpoint, for_each_file
from nibbleflow.settings import default_store, home


class Registry:
    def __init__(self, store: str | None = None) -> None:
        self._storage = open_storage(default_store() if store is None else store)
        self.url = self._storage.url("")

    def names(self) -> list[str]:
        return self._storage.folders("models")

    def versions(self, name: str) -> list[Manifest]:
        """A version exists once its manifest does."""
        begun = filter(VERSION.fullmatch, self._storage.folders(f"models/{check_name(name)}/versions"))
        return [manifest for version in begun if (manifest := self._manifest(name, version))]

    def aliases(self, name: str) -> Aliases:
        return Aliases(self._storage, name)

    def resolve(self, name: str, selector: str) -> Manifest:
        """`selector` is a version or an alias."""
        move = None if VERSION.fullmatch(selector) else self.aliases(name).current(selector)
        version = move.version if move else selector
        if not VERSION.fullmatch(version) or (manifest := self._manifest(name, version)) is None:
            raise NibbleflowError(f"{name}@{version} is not in the store {self.url}. See `nibbleflow list`.")
        return manifest

    def location(self, name: str, version: str) -> str:
        return self._storage.url(_version_key(name, version))

    def push(self, folder: Path, name: str, manifest: Manifest) -> None:
        """`manifest` must be true of `folder`. Pushing a version again mends its stored files."""
        prefix = _version_key(name, manifest.version)
        sizes = {file: record.size for file, record in manifest.files.items()}
        stored = self._storage.local_path(prefix)
        if stored:
            sizes = {fault.subject: sizes[fault.subject] for fault in manifest_faults(stored, manifest.files)}
        for_each_file(lambda file: self._storage.upload(f"{prefix}/{file}", folder / file), sizes, "Pushing")
        if faults := manifest_faults(stored or folder, {file: manifest.files[file] for file in sizes}):
            raise CheckpointError(folder, faults, "It changed while it was being pushed. Push it again.")
        self._storage.create(f"{prefix}/{MANIFEST}", manifest.to_bytes())

    def pull(self, name: str, manifest: Manifest, out: Path) -> None:
        download_checkpoint(self._storage, _version_key(name, manifest.version), manifest, out)

    def checkout(self, name: str, manifest: Manifest) -> Path:
        """A folder on this machine that holds the version. Loading it checks it against its manifest."""
        prefix = _version_key(name, manifest.version)
        return self._storage.local_path(prefix) or cached_copy(self._storage, prefix, manifest)

    def add_result(self, name: str, version: str, result: Mapping[str, Any]) -> str:
        """Returns its key."""
        key = f"{_results_key(name, version)}/{datetime.now(UTC):%Y%m%dT%H%M%S%fZ}-{uuid4().hex[:6]}.json"
        if not self._storage.create(key, json.dumps(result, indent=1).encode() + b"\n"):
            raise NibbleflowError(f"{self._storage.url(key)} exists already.")
        return key

    def result_url(self, key: str) -> str:
        return self._storage.url(key)

    def promote(self, name: str, version: str, alias: str, forced_because: str | None = None) -> Move:
        """Needs the version's latest result to be a pass, or else a reason."""
        aliases, version = self.aliases(name), self.resolve(name, version).version
        base = aliases.current(alias)
        if base and base.version == version:
            return base
        if forced_because is not None:
            if not forced_because.strip():
                raise UsageError("A forced promotion needs a reason.")
            return aliases.move(alias, version, base, forced_because, None)
        if (evidence := self._latest_pass(name, version)) is None:
            raise NibbleflowError(
                f"The latest result of {name}@{version} is not a pass, or it has none. "
                "Release it, or add --force --reason TEXT."
            )
        return aliases.move(alias, version, base, "passed the gate", evidence)

    def _latest_pass(self, name: str, version: str) -> str | None:
        if not (results := self._storage.files(prefix := _results_key(name, version))):
            return None
        key = f"{prefix}/{max(results)}"
        try:
            return key if json.loads(self._storage.read(key) or b"")["verdict"]["outcome"] == "pass" else None
        except (ValueError, KeyError, TypeError):
            raise NibbleflowError(f"{self._storage.url(key)} is not a readable result.") from None

    def _manifest(self, name: str, version: str) -> Manifest | None:
        prefix = _version_key(name, version)
        if (content := self._storage.read(f"{prefix}/{MANIFEST}")) is None:
            return None
        manifest = parse_manifest(content, self._storage.url(prefix))
        if manifest.version != version:
            raise NibbleflowError(f"The manifest in {self._storage.url(prefix)} describes another version.")
        return manifest


def cached_copy(storage: Storage, prefix: str, manifest: Manifest) -> Path:
    folder = home() / "checkpoints" / manifest.version
    if folder.exists() and manifest_faults(folder, manifest.files):
        shutil.rmtree(folder, ignore_errors=True)
    if not folder.exists():
        try:
            download_checkpoint(storage, prefix, manifest, folder)
        except (OSError, UsageError):
            if not (folder / MANIFEST).is_file():  # or else another process got there first
                raise
    return folder


def _version_key(name: str, version: str) -> str:
    return f"models/{check_name(name)}/versions/{version}"


def _results_key(name: str, version: str) -> str:
    return f"models/{check_name(name)}/results/{version}"
