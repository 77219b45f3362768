"""Removes the versions that no alias, recent move or running job needs."""

import time
from collections.abc import Callable
from typing import NamedTuple

from nibbleflow.checkpoint.manifest import MANIFEST
from nibbleflow.errors import UsageError
from nibbleflow.registry.marks import CLAIM, PIN, PUSHED, Marks
from nibbleflow.registry.names import VERSION
from nibbleflow.registry.registry import Registry, model_key, version_key

DAY = 24 * 3600


class Finding(NamedTuple):
    name: str
    version: str
    size: int
    kept_because: str | None


class Collector:
    def __init__(self, registry: Registry, name: str, keep: int, keep_days: float) -> None:
        """Keeps what `keep` rollbacks of an alias would reach, and all that was used within `keep_days`."""
        if not (keep >= 0 and keep_days >= 0):
            raise UsageError("What gc keeps cannot be negative.")
        self._registry = registry
        self._storage = registry.storage
        self._name = name
        self._aliases = registry.aliases(name)
        self._keep = keep
        self._since = time.time() - keep_days * DAY

    def run(self, dry: bool) -> list[Finding]:
        begun = {
            v for kind in ("versions", "marks") for v in self._storage.folders(model_key(self._name, kind))
        }
        findings = []
        needed = self._needed()
        for version in sorted(filter(VERSION.fullmatch, begun)):
            files = self._storage.files(version_key(self._name, version), hidden=True)
            reason = needed.get(version) or self._in_use(version)
            if not (reason or dry):
                reason = self._remove(version)
            findings.append(Finding(self._name, version, sum(file.size for file in files.values()), reason))
        return findings

    def _needed(self) -> dict[str, str]:
        needed: dict[str, str] = {}
        for move in self._aliases.history():
            if move.previous and move.time.timestamp() > self._since:
                needed[move.previous] = f"recently {move.alias}"
        currents = list(filter(None, map(self._aliases.current, self._aliases.names())))
        for move in currents:
            for _ in range(self._keep):
                if earlier := self._aliases.before(move):
                    move, needed[earlier.version] = earlier, f"a rollback of {move.alias} may need it"
        return needed | {move.version: f"it is {move.alias}" for move in currents}

    def _in_use(self, version: str) -> str | None:
        marks = self._registry.marks(self._name, version)
        if marks.is_pinned():
            return "a push, promotion or release is at work on it, or was within a day"
        files = self._storage.files(version_key(self._name, version))
        written = [*files.values(), *(found for mark, found in marks.present().items() if mark == PUSHED)]
        return "recently stored" if any(file.modified > self._since for file in written) else None

    def _remove(self, version: str) -> str | None:
        marks = self._registry.marks(self._name, version)
        while True:
            with marks.claimed() as is_safe:
                # Pins first: a promotion that has dropped its pin by now shows in the aliases.
                if reason := self._in_use(version) or self._needed().get(version):
                    return reason
                if self._delete(version, marks, is_safe):
                    return None

    def _delete(self, version: str, marks: Marks, is_safe: Callable[[], bool]) -> bool:
        """The manifest goes first, so that what is left is never taken for a version."""
        prefix = version_key(self._name, version)
        evaluations = self._registry.documents(self._name, "evaluations")
        files = sorted(self._storage.files(prefix, hidden=True), key=lambda file: file != MANIFEST)
        keys = [f"{prefix}/{file}" for file in files]
        keys += [
            f"{evaluations.root}/{version}/{file}"
            for file in self._storage.files(f"{evaluations.root}/{version}")
        ]
        for key in keys:
            if not is_safe():
                return False
            self._storage.delete(key)
        for mark, found in marks.present().items():
            # A fresh pin is that of a writer who waits for this claim, and a fresh claim may be a live gc's.
            if is_safe() and (not mark.startswith((PIN, CLAIM)) or found.modified < time.time() - DAY):
                marks.remove(mark)
        return True
