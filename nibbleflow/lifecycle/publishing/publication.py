"""Checks that a version may be published, and uploads it with its card in one commit."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from nibbleflow.checkpoint.any_model import summarize_model
from nibbleflow.checkpoint.description import CONFIG
from nibbleflow.checkpoint.manifest import MANIFEST, Manifest, manifest_faults, parse_manifest
from nibbleflow.errors import CheckpointError, NibbleflowError
from nibbleflow.evaluate.results import Result
from nibbleflow.files.hub import HubRepository
from nibbleflow.files.hub_upload import WritableRepository
from nibbleflow.files.weight_files import PICKLED_WEIGHTS, weight_files
from nibbleflow.lifecycle.publishing.card import card_metadata, card_text
from nibbleflow.lifecycle.publishing.file_scan import private_findings
from nibbleflow.lifecycle.publishing.readme import LICENCE_KEYS, README, split_readme, with_card
from nibbleflow.lifecycle.publishing.redaction import hub_base, public_manifest
from nibbleflow.options.common import HubOptions
from nibbleflow.registry.documents import DamagedRecordError
from nibbleflow.registry.registry import Registry
from nibbleflow.registry.transfer import DAMAGED_REMEDY

log = logging.getLogger(__name__)
SPARE_CARD = "MODEL_CARD.md"  # where the card goes if the version has a README of its own


@dataclass(frozen=True, kw_only=True)
class PublishRequest:
    """What to publish where, and which refusals to waive."""

    name: str
    selector: str
    repo_id: str
    public: bool = False
    force: bool = False
    as_is: bool = False
    licence: str | None = None


class Upload(NamedTuple):
    """How a repository stands after a publication."""

    url: str
    commit: str
    private: bool
    changed: bool
    removed: list[str]


class Publication:
    """A version that has been checked for publishing, and its card. Making one changes nothing on the hub."""

    def __init__(self, registry: Registry, request: PublishRequest) -> None:
        self._request = request
        stored = registry.resolve(request.name, request.selector)
        self.reference = f"{request.name}@{stored.version}"
        result = self._read_verdict(registry, stored.version)
        self.verdict = result.verdict.outcome if result else None
        self._folder = registry.checkout(request.name, stored)
        log.info("Checking the hashes of %s", self.reference)
        if faults := manifest_faults(self._folder, stored.files):
            raise CheckpointError(registry.location(request.name, stored.version), faults, DAMAGED_REMEDY)
        self._require_nothing_private(stored)
        self.manifest = public_manifest(stored, result)
        self.card_file = self._choose_card_file()
        summary = summarize_model(self._folder)
        self._metadata = card_metadata(self.manifest.provenance, summary) | self._source_licence()
        self._text = card_text(request.repo_id, self.manifest, summary, result)

    def card(self, existing: str = "") -> str:
        """Return the card's file, keeping what the repository's owner wrote in the `existing` one."""
        where = f"{self.card_file} in {self._request.repo_id}"
        return with_card(existing, where, self._metadata, self._text, self._request.licence)

    def upload(self) -> Upload:
        """Make the repository hold this version, and remove what only an earlier version needed."""
        request = self._request
        repository = WritableRepository(request.repo_id, private=not request.public)
        earlier_files = _earlier_files(repository)
        if not repository.is_private and not request.public:
            raise NibbleflowError(
                f"{request.repo_id} is public, so everybody would see this version. Add --public if they may."
            )
        if repository.is_private and request.public:
            log.warning("%s stays private. Only its settings on the hub change that.", request.repo_id)
        existing = None if self.card_file in earlier_files else repository.read(self.card_file)
        files: dict[str, Path | bytes] = {name: self._folder / name for name in self.manifest.files}
        files[MANIFEST] = self.manifest.to_bytes()
        files[self.card_file] = self.card((existing or b"").decode(errors="replace")).encode()
        if README in earlier_files:
            earlier_files.add(SPARE_CARD)
        removed = sorted(earlier_files & repository.files - files.keys())
        log.info("Uploading %.1f MB to %s", self.manifest.size / 1e6, request.repo_id)
        commit = repository.commit(files, removed, f"Publish version {self.manifest.version} with nibbleflow")
        return Upload(repository.url, commit, repository.is_private, commit != repository.head, removed)

    def _read_verdict(self, registry: Registry, version: str) -> Result | None:
        """Return the latest result, and raise unless it is a pass or the request is forced."""
        results = registry.results(self._request.name, version)
        names = results.timeline()
        result = None
        problem = "no release has judged it"
        try:
            result = results.require(names[-1], Result) if names else None
        except DamagedRecordError as error:
            log.warning("%s", error)
            problem = "its latest result cannot be read"
        if result:
            problem = f"its latest verdict is {result.verdict.outcome!r}"
        if self._request.force or (result and result.verdict.outcome == "pass"):
            return result
        raise NibbleflowError(
            f"{self.reference} was not published, because {problem}. "
            "--force publishes it with a card that says that it has not passed."
        )

    def _require_nothing_private(self, manifest: Manifest) -> None:
        findings = list(private_findings(self._folder, manifest))
        if findings and not self._request.as_is:
            lines = [
                f"{self.reference} was not published, because its files may hold something private:",
                *(f"  {finding}" for finding in findings),
                f"The files are in {self._folder}. To change one, mend the source and release it again. "
                "--as-is publishes them as they are.",
            ]
            raise NibbleflowError("\n".join(lines))
        for finding in findings:
            log.warning("%s", finding)

    def _choose_card_file(self) -> str:
        if README not in self.manifest.files:
            return README
        if SPARE_CARD in self.manifest.files:
            raise NibbleflowError(
                f"{self.reference} has both {README} and {SPARE_CARD}, so no card can be added."
            )
        log.warning(
            "The version has its own %s, which the hub will show. The card is %s.", README, SPARE_CARD
        )
        return SPARE_CARD

    def _source_licence(self) -> dict[str, Any]:
        """Return the licence that the source's own card names, because it binds a quantized copy too."""
        if self._request.licence:
            return {}
        base = hub_base(self.manifest.provenance)
        try:
            licence = _read_licence(*base) if base else {}
        except NibbleflowError as error:
            raise type(error)(
                f"The source's licence could not be read. {error} Or name it with --license."
            ) from None
        if "license" not in licence:
            log.warning("The source's licence is not known. --license names it.")
        return licence


def _read_licence(repo_id: str, commit: str) -> dict[str, Any]:
    source = HubRepository(repo_id, HubOptions(revision=commit))
    if README not in source.files:
        return {}
    source.ensure([README])
    metadata, _ = split_readme((source.folder / README).read_text(errors="replace"), f"{README} in {repo_id}")
    return {key: metadata[key] for key in LICENCE_KEYS if isinstance(metadata.get(key), str | list)}


def _earlier_files(repository: WritableRepository) -> set[str]:
    """List the files of the version that was published before. Raise if another model is there."""
    content = repository.read(MANIFEST)
    earlier = set(parse_manifest(content, repository.repo_id).files if content else ())
    others = {name for name in repository.files - earlier if "/" not in name}
    foreign = weight_files(others) | {
        name for name in others if name == CONFIG or PICKLED_WEIGHTS.fullmatch(name)
    }
    if foreign:
        raise NibbleflowError(
            f"{repository.repo_id} holds a model that nibbleflow did not publish ({min(foreign)}), and two "
            "models cannot share a repository. Choose another name, or delete those files on the hub."
        )
    return earlier
