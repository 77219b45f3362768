"""The commands fetch, verify and quantize."""

from pathlib import Path
from typing import Annotated, Any

import typer

from nibbleflow.cli.options import Json, Token, use_token
from nibbleflow.cli.output import megabytes, show
from nibbleflow.errors import CheckpointError, Fault, UnsupportedError
from nibbleflow.lifecycle.options import SourceOptions
from nibbleflow.options.common import DeviceOptions, HubOptions
from nibbleflow.quantize.options import QuantizeOptions

WORST_TENSORS_SHOWN = 3


def fetch(source: SourceOptions, token: Token = None, as_json: Json = False) -> None:
    """Download a model and check its files.

    Only the files that are missing or damaged are downloaded. A LoRA adapter is merged into its base model.
    """
    from nibbleflow.checkpoint.any_model import open_model
    from nibbleflow.registry.locate import locate

    use_token(token)
    snapshot = locate(source.model, source.store, source.only(HubOptions), base_model=source.base_model)
    size = open_model(snapshot.path).size
    document: dict[str, Any] = {
        "model": snapshot.model,
        "commit": snapshot.commit,
        "path": str(snapshot.path),
    }
    rows = [(key.capitalize(), value) for key, value in document.items() if value]
    if snapshot.lineage:
        document["lineage"] = snapshot.lineage.model_dump()
        rows += snapshot.lineage.rows()
    rows.append(("Weights", megabytes(size)))
    rows.append(("Downloaded", ", ".join(snapshot.fetched) or "nothing"))
    show(as_json, document | {"bytes": size, "downloaded": snapshot.fetched}, rows)


def verify(
    folder: Annotated[Path, typer.Argument(help="The model folder to check.")], as_json: Json = False
) -> None:
    """Check that a model folder is complete and undamaged.

    Every fault is listed, and the exit status is 1 if there is any.
    """
    from nibbleflow.checkpoint import verify as verification
    from nibbleflow.checkpoint.doubts import checkpoint_warnings
    from nibbleflow.checkpoint.manifest import MANIFEST

    path = str(folder.absolute())
    try:
        checkpoint = verification.verify(folder)
    except (CheckpointError, UnsupportedError) as error:
        faults = error.faults if isinstance(error, CheckpointError) else [Fault("unsupported", str(error))]
        lines = [[str(fault)] for fault in faults]
        lines.append([f"{len(faults)} fault(s) in {folder}"])
        show(as_json, {"path": path, "ok": False, "faults": [fault._asdict() for fault in faults]}, lines)
        raise typer.Exit(1) from None
    summary = checkpoint.summary
    warnings = checkpoint_warnings(checkpoint)
    has_manifest = (folder / MANIFEST).exists()
    document = {
        "path": path,
        "ok": True,
        "faults": [],
        "architecture": summary.name,
        "format": summary.format,
        "tensors": len(checkpoint.tensors),
        "bytes": checkpoint.size,
        "hashes_checked": has_manifest,
        "warnings": warnings,
    }
    rows = [
        ("Sound", f"{summary.name}, {summary.format}"),
        ("Weights", f"{len(checkpoint.tensors):,} tensors, {megabytes(checkpoint.size)}"),
        ("Hashes", f"match {MANIFEST}" if has_manifest else f"not checked, for there is no {MANIFEST}"),
    ]
    rows += [("Warning", warning) for warning in warnings]
    show(as_json, document, rows)


def quantize(
    source: SourceOptions,
    out: Annotated[Path, typer.Argument(help="The folder to write. It must be new or empty.")],
    options: QuantizeOptions,
    compute: DeviceOptions,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Quantize a model to 4 bits (NVFP4), and write it to a folder.

    The folder is verified, and holds all that an engine needs. Its accuracy is not measured: use `release`
    or `compare` for that.
    """
    from nibbleflow.files.atomic import require_empty_or_absent
    from nibbleflow.quantize.calibration import load_calibration
    from nibbleflow.quantize.report import REPORT, read_report
    from nibbleflow.registry.locate import locate_source

    recipe = options.recipe_named(options.recipe, options.fp8_share)
    require_empty_or_absent(out)
    use_token(token)
    hub = source.only(HubOptions)
    calibration = load_calibration(
        options.calibration, options.calibration_tokens, hub, options.sampled_tokens
    )
    snapshot = locate_source(source.model, source.store, hub, source.base_model)

    from nibbleflow.quantize import run  # imports torch, so bad input is refused first

    manifest = run.quantize(snapshot, out, recipe, calibration, compute.device)
    path = out.absolute()
    document: dict[str, Any] = {
        "path": str(path),
        "bytes": manifest.size,
        "weight_version": manifest.weight_version,
    }
    rows = [("Checkpoint", str(path)), ("Size", megabytes(manifest.size)), ("Recipe", recipe.name)]
    if snapshot.lineage:
        rows += snapshot.lineage.rows()
    if report := read_report(out):
        document["report"] = str(path / REPORT)
        for module, error in report.worst(WORST_TENSORS_SHOWN).items():
            rows.append(("Hurt most", f"{error:.1%} of the output of {module}"))
        rows.append(("Every tensor", document["report"]))
    rows += [("Note", note) for note in manifest.provenance.notes]
    show(as_json, document | manifest.provenance.model_dump(), rows)
