"""Chooses what may be published of a version's provenance and result. All else stays private."""

import re
from typing import Any

from nibbleflow.checkpoint.lineage import Export, Lineage, Origin
from nibbleflow.checkpoint.manifest import Manifest, Provenance
from nibbleflow.evaluate.results import Result
from nibbleflow.files.hub_upload import is_hub_id

UNNAMED = "a model that is not on the hub"
PUBLIC_CALIBRATION = re.compile(r"built-in|hf://datasets/.*")
CALIBRATION_COUNTS = ("sequences", "tokens", "sampled_tokens")
# Marks of a path, an address, a file's name or a quotation, none of which a sentence of figures has.
FOREIGN_TEXT = re.compile(r"""[/\\@"`]|(?<!\w)'|\w\.[^\W\d]""")


def public_manifest(manifest: Manifest, result: Result | None) -> Manifest:
    """Return a manifest of the same files and version, without results and with a public provenance."""
    provenance = manifest.provenance
    if result:  # the build may have been made from a copy of the source
        named = {"source": result.model, "source_commit": result.commit, "lineage": result.lineage}
        provenance = provenance.model_copy(update=named)
    is_on_hub = _is_on_hub(provenance.source, provenance.source_commit)
    public = Provenance(
        source=provenance.source if is_on_hub else None,
        source_commit=provenance.source_commit if is_on_hub else None,
        recipe=provenance.recipe,
        calibration=_public_calibration(provenance.calibration),
        libraries=provenance.libraries,
        notes=[note for note in provenance.notes if not re.search(r"^in the source|[/\\@]", note)],
        lineage=_public_lineage(provenance.lineage),
        export=_public_export(provenance.export),
    )
    return Manifest(weight_version=manifest.weight_version, files=manifest.files, provenance=public)


def hub_base(provenance: Provenance) -> tuple[str, str] | None:
    """Return the hub id and commit of the model that the weights come from, which for a LoRA is its base."""
    base = provenance.lineage.base if provenance.lineage else None
    model = base.model if base else provenance.source
    commit = base.commit if base else provenance.source_commit
    return (model, commit) if model and commit and _is_on_hub(model, commit) else None


def public_sentence(text: str) -> str | None:
    """Return one of the gate's sentences without any error that it quotes, or None if it may not be shown."""
    text = text.partition(", because ")[0]
    return None if FOREIGN_TEXT.search(text) else text


def _is_on_hub(model: str | None, commit: str | None) -> bool:
    """Only the commit tells a hub id from a relative path."""
    return bool(model and commit and is_hub_id(model))


def _public_origin(origin: Origin) -> Origin:
    return (
        origin if _is_on_hub(origin.model, origin.commit) else Origin(model=UNNAMED, version=origin.version)
    )


def _public_lineage(lineage: Lineage | None) -> Lineage | None:
    if not (lineage and lineage.adapter and lineage.base):
        return None
    return Lineage(adapter=_public_origin(lineage.adapter), base=_public_origin(lineage.base))


def _public_export(export: Export | None) -> Export | None:
    if export is None:
        return None
    return Export(origin=_public_origin(export.origin), producer=export.producer, format=export.format)


def _public_calibration(calibration: dict[str, Any] | None) -> dict[str, Any] | None:
    if not calibration:
        return None
    name = str(calibration.get("name"))
    counts = {key: calibration[key] for key in CALIBRATION_COUNTS if isinstance(calibration.get(key), int)}
    return {"name": name if PUBLIC_CALIBRATION.fullmatch(name) else "private text"} | counts
