"""Removes the versions that no alias, recent move or running job needs."""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from nibbleflow.checkpoint.manifest import MANIFEST
from nibbleflow.errors import CheckpointError, UnreachableError, UnsupportedError, UsageError
from nibbleflow.registry.alias_needs import AliasNeeds
from nibbleflow.registry.marks import CLAIM, PIN, PUSHED, Marks
from nibbleflow.registry.names import VERSION
from nibbleflow.registry.registry import Registry, model_key, version_key

log = logging.getLogger(__name__)
DAY_SECONDS = 24 * 3600
MAX_CLAIMS = 30  # on one version


class Finding(NamedTuple):
    """What gc decided about one version. It is removed unless `kept_because` gives a reason."""

    name: str
    version: str
    size: int
    kept_because: str | None


class GarbageCollector:
    """The garbage collector of one model's versions."""

    def __init__(self, registry: Registry, name: str, keep: int, keep_days: float) -> None:
        """Keep what `keep` rollbacks of an alias would reach, and all that was used within `keep_days`."""
        if not (keep >= 0 and keep_days >= 0):
            raise UsageError("What gc keeps cannot be negative.")
        self._registry = registry
        self._storage = registry.storage
        self._name = name
        self._keep = keep
        self._recent_since = time.time() - keep_days * DAY_SECONDS

    def run(self, dry_run: bool) -> list[Finding]:
        """Remove the versions that nothing needs, unless this is a dry run, and report on every version."""
        # A push that was killed may have left marks and no files.
        versions = set(self._storage.folders(model_key(self._name, "versions")))
        versions.update(self._storage.folders(model_key(self._name, "marks")))
        findings = []
        needs = AliasNeeds(self._registry.aliases(self._name), self._keep, self._recent_since)
        for version in sorted(filter(VERSION.fullmatch, versions)):
            files = self._storage.all_files(version_key(self._name, version))
            why_unknown = self._why_unknown(version)
            kept_because = needs.reason_to_keep(version) or why_unknown or self._why_in_use(version)
            if not kept_because and not dry_run:
                kept_because = self._remove_if_unused(version, needs)
            size = sum(file.size for file in files.values())
            findings.append(Finding(self._name, version, size, kept_because))
        return findings

    def _why_unknown(self, version: str) -> str | None:
        """Return a reason to keep a version that is not this nibbleflow's to judge, and warn of damage."""
        try:
            self._registry.read_manifest(self._name, version)
        except (UnsupportedError, PermissionError) as error:
            log.warning("%s", error)
            return "its manifest cannot be read by this nibbleflow"
        except CheckpointError as error:
            log.warning("%s", " ".join(str(error).split()))
        return None

    def _why_in_use(self, version: str) -> str | None:
        """Return a reason to keep a version if it is pinned or was stored recently."""
        marks = self._registry.marks(self._name, version)
        if marks.is_pinned():
            return "a push, promotion or release is at work on it, or was within a day"
        files = self._storage.all_files(version_key(self._name, version))
        write_times = [file.modified for file in files.values()]
        if pushed := marks.list_all().get(PUSHED):
            write_times.append(pushed.modified)
        if any(write_time > self._recent_since for write_time in write_times):
            return "recently stored"
        return None

    def _remove_if_unused(self, version: str, needs: AliasNeeds) -> str | None:
        """Claim a version and remove it, or return the reason to keep it. A lapsed claim is renewed."""
        marks = self._registry.marks(self._name, version)
        for _ in range(MAX_CLAIMS):
            with marks.claimed() as is_safe:
                # Pins first: a promotion that has dropped its pin by now shows in the aliases.
                if reason := self._why_in_use(version):
                    return reason
                needs.refresh()
                if reason := needs.reason_to_keep(version):
                    return reason
                if self._delete_files(version, marks, is_safe):
                    return None
        raise UnreachableError(
            f"The store is too slow for gc, whose claim on {self._name}@{version} lapsed {MAX_CLAIMS} times."
        )

    def _delete_files(self, version: str, marks: Marks, is_safe: Callable[[], bool]) -> bool:
        """Delete a version's files, evaluations and marks. Return False if the claim lapsed first.

        The manifest goes first, so that what is left is never taken for a version.
        """
        prefix = version_key(self._name, version)
        evaluations_prefix = model_key(self._name, "evaluations", version)
        files = sorted(self._storage.all_files(prefix), key=lambda file: file != MANIFEST)
        keys = [f"{prefix}/{file}" for file in files]
        keys += [f"{evaluations_prefix}/{file}" for file in self._storage.files(evaluations_prefix)]
        for key in keys:
            if not is_safe():
                return False
            self._storage.delete(key)
        for mark, info in marks.list_all().items():
            # A fresh pin is that of a writer who waits for this claim, and a fresh claim may be a live gc's.
            is_stale = info.modified < time.time() - DAY_SECONDS
            if is_safe() and (is_stale or not mark.startswith((PIN, CLAIM))):
                marks.remove(mark)
        return True
