"""A candidate that another tool made: whether it fits the source, and its manifest."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nibbleflow.checkpoint.any_model import AnyCheckpoint, open_model
from nibbleflow.checkpoint.contents import essential_files
from nibbleflow.checkpoint.description import GENERATION_CONFIG, QUANT_CONFIG, read_config
from nibbleflow.checkpoint.doubts import weight_warnings
from nibbleflow.checkpoint.lineage import Export, Origin
from nibbleflow.checkpoint.manifest import (
    Manifest,
    Provenance,
    content_version,
    manifest_of,
    read_manifest,
)
from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.checkpoint.tokenizer import read_tokenizer, stop_token_ids
from nibbleflow.checkpoint.tokenizer_identity import show_difference
from nibbleflow.checkpoint.verify import verify
from nibbleflow.errors import NibbleflowError
from nibbleflow.files.hashing import FileRecord, hash_files
from nibbleflow.files.small import read_json
from nibbleflow.formats.quantization import COMPRESSED_TENSORS, MODELOPT
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.lifecycle.records import Source
from nibbleflow.lifecycle.sizes import SIZE_SETTINGS, stated_sizes
from nibbleflow.quantize.report import REPORT
from nibbleflow.registry.locations import Configuration

GPT2_SIZE_SETTINGS = ("n_embd", "n_layer", "n_head")


@dataclass(frozen=True)
class GivenCandidate:
    """A verified candidate, in a folder that is not the release's to change."""

    folder: Path
    manifest: Manifest


def require_candidate(options: ReleaseOptions, source: Configuration, candidate: Configuration) -> None:
    """Refuse a candidate whose configuration shows that it is no quantized form of the source."""
    summary = candidate.summary
    if not summary.quantization:
        raise NibbleflowError(
            f"The candidate {options.candidate} is not quantized. Leave out --candidate to quantize a model, "
            "or use `compare` to judge one model against another."
        )
    expected = _architecture(source)
    found = _architecture(candidate)
    differences = [
        f"{key} is {found[key]}, not {value}"
        for key, value in expected.items()
        if found.get(key, value) != value
    ]
    if differences:
        raise NibbleflowError(
            f"The candidate {options.candidate} has another architecture than {options.model}: "
            f"its {'; '.join(differences)}."
        )
    if options.emulate_w4a4 and not summary.has_input_scales:
        raise NibbleflowError(
            f"The candidate {options.candidate} is {summary.format}, which has no scales for --emulate-w4a4."
        )


def hash_candidate(folder: Path) -> dict[str, FileRecord]:
    """Hash those of a candidate's files that are stored: the model's, and nibbleflow's own report of it."""
    earlier = read_manifest(folder)
    names = essential_files(folder)
    if earlier and REPORT in earlier.files and (folder / REPORT).is_file():
        names.append(REPORT)
    return hash_files(folder, names)


def describe_candidate(snapshot: Snapshot, source: Source) -> GivenCandidate:
    """Verify a candidate, and build a manifest of its model files that says who made it."""
    folder = snapshot.path
    earlier = read_manifest(folder)
    files = hash_candidate(folder)
    checkpoint = verify(folder, hashed=lambda: files)
    assert source.folder is not None
    warnings = _compare_texts(open_model(source.folder), checkpoint, snapshot.model)
    warnings += [f"In the candidate: {warning}" for warning in weight_warnings(folder)]
    if earlier and earlier.provenance.recipe and not earlier.provenance.export:
        provenance = earlier.provenance
        producer = f"nibbleflow {provenance.libraries.get('nibbleflow', '')}".strip()
    else:
        tool, producer = _read_producer(folder)
        provenance = Provenance(
            source=source.model, source_commit=source.commit, lineage=source.lineage, recipe=tool
        )
    origin = Origin(model=snapshot.model, commit=snapshot.commit, version=content_version(files))
    export = Export(origin=origin, producer=producer, format=checkpoint.summary.format, warnings=warnings)
    provenance = provenance.model_copy(update={"export": export})
    return GivenCandidate(folder, manifest_of(checkpoint, files, provenance))


def _compare_texts(source: AnyCheckpoint, candidate: AnyCheckpoint, name: str) -> list[str]:
    """Refuse a candidate that has lost its chat template or a stop token, which a gate might not see.

    Return a sentence for each other way in which it treats text unlike its source.
    """
    expected = read_tokenizer(source.folder)
    found = read_tokenizer(candidate.folder)
    remedy = f"Copy the source's tokenizer, chat template and {GENERATION_CONFIG} into it."
    warnings = []
    if found.identity != expected.identity:  # the gate fails it
        warnings.append(
            f"The candidate has another tokenizer: {show_difference(expected.backend, found.backend)}."
        )
    elif lost := set(stop_token_ids(source.summary, expected)) - set(
        stop_token_ids(candidate.summary, found)
    ):
        raise NibbleflowError(f"The candidate {name} lacks the source's stop token {min(lost)}. {remedy}")
    if found.chat_template != expected.chat_template and expected.chat_template:
        if found.template_flaw or not found.chat_template:
            cause = found.template_flaw or "it is missing"
            raise NibbleflowError(
                f"The chat template of the candidate {name} cannot be used: {cause}. {remedy}"
            )
        warnings.append(
            "The candidate's chat template is not the source's, and only --protocol chat judges that."
        )
    return warnings


def _architecture(model: Configuration) -> dict[str, Any]:
    return {"class": model.summary.name} | stated_sizes(model.config, SIZE_SETTINGS + GPT2_SIZE_SETTINGS)


def _read_producer(folder: Path) -> tuple[str, str]:
    """Return the name of the tool that a checkpoint's configuration credits, without and with its version."""
    config = read_config(folder)
    text_config = config.get("text_config") or {}
    section = config.get("quantization_config") or text_config.get("quantization_config") or {}
    for document in (read_json(folder, QUANT_CONFIG) or {}, section):
        producer = document.get("producer")
        if isinstance(producer, dict) and producer.get("name") == MODELOPT:
            return MODELOPT, f"ModelOpt {producer.get('version') or ''}".strip()
    if section.get("quant_method") == COMPRESSED_TENSORS:
        # llm-compressor signs its exports only with the library that writes them.
        return COMPRESSED_TENSORS, f"{COMPRESSED_TENSORS} {section.get('version') or ''}".strip()
    return "imported", "a tool that it does not name"
