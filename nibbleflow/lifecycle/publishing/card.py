"""Writes a model card: how a version was made, what the gate found, and how to serve it."""

from typing import Any

from nibbleflow.checkpoint.description import ModelSummary
from nibbleflow.checkpoint.manifest import Manifest, Provenance
from nibbleflow.evaluate import markdown
from nibbleflow.evaluate.options import NAMED_SETS
from nibbleflow.evaluate.results import LabelledRows, Result
from nibbleflow.lifecycle.publishing.redaction import UNNAMED, hub_base, public_sentence
from nibbleflow.quantize.misloads import misload_notes

WITHHELD = "not published"


def card_metadata(provenance: Provenance, summary: ModelSummary) -> dict[str, Any]:
    """Return the card's YAML metadata, but for the licence."""
    tags = ["nibbleflow"]
    if "NVFP4" in summary.format:
        tags.append("nvfp4")
    metadata: dict[str, Any] = {"pipeline_tag": "text-generation", "tags": tags}
    if base := hub_base(provenance):
        metadata["base_model"] = base[0]
        if provenance.lineage:  # with an adapter merged in, it no longer answers as its base does
            metadata["base_model_relation"] = "finetune"
        elif summary.quantization:
            metadata["base_model_relation"] = "quantized"
    return metadata


def card_text(repo_id: str, manifest: Manifest, summary: ModelSummary, result: Result | None) -> str:
    """Return the card's Markdown. `manifest` must be the public one."""
    blocks = [
        f"# {markdown.escape(repo_id.partition('/')[2])}",
        _verdict_sentence(result),
        "## How it was made",
        markdown.table(("Item", "Value"), _recipe_rows(manifest, summary, result)),
    ]
    if result:
        blocks += ["## Evidence", *_evidence_blocks(result)]
    blocks += ["## How to serve it", *_serving_blocks(repo_id, result)]
    notes = manifest.provenance.notes
    if misload_notes(notes):
        blocks.append("**Not every server loads these files.** Read the notes below before you choose one.")
    if notes:
        blocks += ["## Notes from the quantizer", "\n".join(f"- {markdown.escape(note)}" for note in notes)]
    return markdown.document(blocks)


def _verdict_sentence(result: Result | None) -> str:
    if result is None:
        return (
            "**This model has not passed nibbleflow's gate.** There is no verdict on it, so test it yourself."
        )
    date = f"{result.time:%Y-%m-%d}"
    if result.verdict.outcome == "pass":
        return f"This model passed nibbleflow's gate on {date}. The gate compares it with its source."
    return (
        f"**This model did not pass nibbleflow's gate.** The verdict of {date} is "
        f"**{result.verdict.outcome}**, and it was published in spite of that."
    )


def _recipe_rows(manifest: Manifest, summary: ModelSummary, result: Result | None) -> LabelledRows:
    provenance = manifest.provenance
    if provenance.lineage:
        rows = provenance.lineage.rows()
    elif base := hub_base(provenance):
        rows = [("Source", f"{base[0]} at {base[1][:12]}")]
    else:
        rows = [("Source", UNNAMED if provenance.recipe else "not recorded")]
    rows.append(("Format", summary.format))
    if provenance.export:
        rows.append(("Quantized by", provenance.export.producer))
    elif provenance.recipe:
        rows.append(("Recipe", provenance.recipe))
    if calibration := provenance.calibration:
        tokens = f", {calibration['tokens']:,} tokens" if "tokens" in calibration else ""
        rows.append(("Calibration", calibration["name"] + tokens))
    if result and result.fp8_share:
        rows.append(("In FP8", f"{result.fp8_share:.1%} of the quantized weights"))
    size = f"{manifest.size / 1e6:,.1f} MB"
    if result:
        size += (
            f" in all. The weights take {result.candidate_bytes / 1e6:,.1f} MB, "
            f"against the source's {result.source_bytes / 1e6:,.1f} MB"
        )
    rows += [("Size", size), ("Version", manifest.version)]
    if provenance.libraries:
        rows.append(("Made with", ", ".join(map(" ".join, provenance.libraries.items()))))
    return rows


def _evidence_blocks(result: Result) -> list[str]:
    verdict = result.verdict
    checks = []
    for check in verdict.checks:
        texts = {field: public_sentence(getattr(check, field)) or WITHHELD for field in ("name", "reason")}
        checks.append(check.model_copy(update=texts))
    reason = public_sentence(verdict.reason) or WITHHELD
    terms = "The source is the model before it was quantized."
    if result.production:
        terms += " Production is the version that this one was to replace."
    return [
        markdown.checks_table(verdict.model_copy(update={"checks": checks, "reason": reason})),
        markdown.table(("Item", "Value"), _score_rows(result)),
        " ".join(_caveats(result)),
        f"{terms} KL measures how far the probabilities of the next token are from the source's, and 0 means "
        "that they are equal. The evidence holds for these questions and texts, so test it on your own work.",
    ]


def _score_rows(result: Result) -> LabelledRows:
    source = result.source
    dataset = source.dataset if source.dataset in NAMED_SETS else "the publisher's own"
    rows = [("Questions", f"{dataset}, {source.num_shots} shots, {source.protocol}")]
    if source.accuracy is not None:
        rows += [("Source", source.describe_score()), ("This model", result.candidate.describe_score())]
    for kind, divergence in result.verdict.divergences.items():
        rows.append((f"Same top token on {kind}", f"{divergence.top1.value:.1%}"))
    rows += result.precision_rows()
    rows.append(("Engine", result.candidate.engine))
    return [(public_sentence(label) or WITHHELD, public_sentence(text) or WITHHELD) for label, text in rows]


def _caveats(result: Result) -> list[str]:
    """Restate the warnings that follow from the figures. The verdict's own may quote a user's files."""
    verdict = result.verdict
    accuracy = result.source.accuracy
    caveats = []
    if accuracy is None:
        caveats.append("The questions had no reference answers, so accuracy was not judged.")
    elif 100 * accuracy <= verdict.margin:
        caveats.append(f"With the source at {accuracy:.1%}, no model could have failed on accuracy.")
    if result.has_system_prompt:
        caveats.append("The questions were asked with a system prompt, which is not published.")
    if not verdict.divergences:
        caveats.append("KL was not judged.")
    if verdict.warning:
        caveats.append("The verdict came with warnings, whose text is not published.")
    return caveats


def _serving_blocks(repo_id: str, result: Result | None) -> list[str]:
    commands = [
        f"nibbleflow serve --model-path {repo_id}",
        f"vllm serve {repo_id}",
        f"python -m sglang.launch_server --model-path {repo_id}",
    ]
    untested = {"vllm": "vLLM", "sglang": "SGLang"}
    if result:
        untested.pop(result.candidate.server_kind or "", None)
    return [
        "Each of these commands starts a server with an OpenAI-compatible API.",
        markdown.code_block("\n".join(commands)),
        f"These files were not judged on {' or '.join(untested.values())}. Support for 4-bit formats "
        "differs between engines, their releases and GPUs, and a server that starts may still misread the "
        "weights. Check its answers, for example with `nibbleflow eval URL`.",
    ]
