"""Builds, reads and checks nibbleflow.json: a checkpoint's files, their hashes, and where it came from."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ValidationError

from nibbleflow.checkpoint.contents import TEMPLATE_FOLDER, list_folder, without_training_state
from nibbleflow.checkpoint.folder import WeightFiles
from nibbleflow.checkpoint.lineage import Export, Lineage
from nibbleflow.errors import CheckpointError, Fault, UnsupportedError, summarize_validation_error
from nibbleflow.files.hashing import FileRecord, hash_files, weight_version
from nibbleflow.files.shards import INDEX
from nibbleflow.files.small import parse_json, read_small_file, why_unreadable
from nibbleflow.files.weight_files import select_weights

MANIFEST = "nibbleflow.json"
FORMAT_VERSION = 1


def _validate_file_name(name: str) -> str:
    base_name = name.removeprefix(f"{TEMPLATE_FOLDER}/")
    if base_name in ("", ".", "..", MANIFEST) or any(character in base_name for character in "/\\\0"):
        raise ValueError(f"{name!r} is not the name of a file in the folder")
    return name


class Provenance(BaseModel):
    """Where a checkpoint came from, and how it was made."""

    source: str | None = None
    source_commit: str | None = None
    recipe: str | None = None
    calibration: dict[str, Any] | None = None
    libraries: dict[str, str] = {}
    notes: list[str] = []
    lineage: Lineage | None = None  # of the source
    export: Export | None = None  # set if it was given to a release as its candidate


class Manifest(BaseModel):
    """The contents of nibbleflow.json."""

    format_version: Literal[1] = 1
    weight_version: str
    files: dict[Annotated[str, AfterValidator(_validate_file_name)], FileRecord]
    provenance: Provenance = Provenance()
    results: dict[str, Any] | None = None  # a summary from the release that first stored it

    @property
    def version(self) -> str:
        """The identity of the whole folder, which is its version in a store."""
        return content_version(self.files)

    @property
    def size(self) -> int:
        return sum(record.size for record in self.files.values())

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=2).encode() + b"\n"


def content_version(files: Mapping[str, FileRecord]) -> str:
    """Name a set of files by their names and contents."""
    listing = "".join(f"{record.sha256}  {name}\n" for name, record in sorted(files.items()))
    return hashlib.sha256(listing.encode()).hexdigest()[:12]


def build_manifest(
    checkpoint: WeightFiles, provenance: Provenance, hashed: dict[str, FileRecord] | None = None
) -> Manifest:
    """Hash a checkpoint's files into a manifest. Those in `hashed` are not read again."""
    hashed = hashed or {}
    unhashed = set(model_files(checkpoint.folder)).difference(hashed)
    return manifest_of(checkpoint, hash_files(checkpoint.folder, unhashed) | hashed, provenance)


def manifest_of(checkpoint: WeightFiles, records: dict[str, FileRecord], provenance: Provenance) -> Manifest:
    """Build the manifest of exactly these files of a checkpoint."""
    files = dict(sorted(records.items()))
    identity = weight_version({shard.name: files[shard.name].xxh3 for shard in checkpoint.shards})
    return Manifest(weight_version=identity, files=files, provenance=provenance)


def model_files(folder: Path) -> list[str]:
    """List the files that a manifest covers: not itself, hidden ones, a stale index or training state."""
    names = [name for name in list_folder(folder) if (folder / name).is_file()]
    if INDEX in names and select_weights(folder, names).index is None:
        names.remove(INDEX)
    return [
        name
        for name in without_training_state(names)
        if name != MANIFEST and not Path(name).name.startswith(".")
    ]


def parse_manifest(content: bytes, where: Path | str) -> Manifest:
    """Parse a manifest, refusing a newer format. `where` is for messages."""
    try:
        document = parse_json(Path(), MANIFEST, content)
        version = document.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UnsupportedError(f"{where}: {MANIFEST} has format version {version}. Upgrade nibbleflow.")
        return Manifest.model_validate(document)
    except CheckpointError as error:
        raise CheckpointError(where, error.faults) from None
    except ValidationError as error:
        raise CheckpointError(where, [Fault(MANIFEST, summarize_validation_error(error))]) from None


def read_manifest(folder: Path) -> Manifest | None:
    """Read a folder's manifest, or return None if it has none."""
    content = read_small_file(folder, MANIFEST)
    return None if content is None else parse_manifest(content, folder)


def manifest_faults(folder: Path, files: dict[str, FileRecord]) -> list[Fault]:
    """List those of `files` that cannot be read or do not match their records."""
    faults = []
    for name in files:
        if problem := why_unreadable(folder / name):
            faults.append(Fault(name, problem))
    actual = hash_files(folder, files.keys() - {fault.subject for fault in faults})
    return faults + [hash_mismatch(name) for name, record in actual.items() if record != files[name]]


def hash_mismatch(name: str) -> Fault:
    """Return the fault of a file that does not match its hash in the manifest."""
    return Fault(
        name, f"its content differs from the hash in {MANIFEST} (if you edited it, delete {MANIFEST})"
    )
