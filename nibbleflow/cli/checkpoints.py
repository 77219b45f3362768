"""fetch, verify and quantize."""

from pathlib import Path
from typing import Annotated, Any

import typer

from nibbleflow.cli import options
from nibbleflow.cli.output import megabytes, show
from nibbleflow.errors import CheckpointError, Fault, UnsupportedError
from nibbleflow.settings import DEFAULT_FORMAT, DEFAULT_RECIPE


def fetch(
    model: options.Model,
    revision: options.Revision = None,
    cache_dir: options.CacheDir = None,
    offline: options.Offline = False,
    token: options.Token = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Download a model and verify it; only what is absent or damaged is fetched."""
    from nibbleflow.checkpoint.folder import open_checkpoint
    from nibbleflow.registry.locate import locate

    snapshot = locate(model, store, options.hub_options(revision, cache_dir, offline, token))
    size = open_checkpoint(snapshot.path).size
    document = {"model": snapshot.model, "commit": snapshot.commit, "path": str(snapshot.path)}
    rows = [(key.capitalize(), value) for key, value in document.items() if value]
    rows += [("Weights", megabytes(size)), ("Downloaded", ", ".join(snapshot.fetched) or "nothing")]
    show(as_json, document | {"bytes": size, "downloaded": snapshot.fetched}, rows)


def verify(
    folder: Annotated[Path, typer.Argument(help="A model folder.")], as_json: options.Json = False
) -> None:
    """Name every fault in a model folder; exit 1 if there is one."""
    from nibbleflow.checkpoint import verify as verification
    from nibbleflow.checkpoint.manifest import MANIFEST

    document: dict[str, Any] = {"path": str(folder.absolute()), "ok": False}
    try:
        checkpoint = verification.verify(folder)
    except (CheckpointError, UnsupportedError) as error:
        faults = error.faults if isinstance(error, CheckpointError) else [Fault("unsupported", str(error))]
        lines = [[str(fault)] for fault in faults] + [[f"{len(faults)} fault(s) in {folder}"]]
        show(as_json, document | {"faults": [fault._asdict() for fault in faults]}, lines)
        raise typer.Exit(1) from None
    description, hashed = checkpoint.description, (folder / MANIFEST).exists()
    document |= {"ok": True, "faults": [], "architecture": description.architecture.name}
    document |= {"format": description.format, "tensors": len(checkpoint.tensors), "bytes": checkpoint.size}
    rows = [
        ("Sound", f"{description.architecture.name}, {description.format}"),
        ("Weights", f"{len(checkpoint.tensors):,} tensors, {megabytes(checkpoint.size)}"),
        ("Hashes", f"match {MANIFEST}" if hashed else f"not checked, for there is no {MANIFEST}"),
    ]
    show(as_json, document | {"hashes_checked": hashed}, rows)


def quantize(
    model: options.Model,
    out: Annotated[Path, typer.Argument(help="The folder to create.")],
    recipe: options.Recipe = DEFAULT_RECIPE,
    calibration: options.Calibration = None,
    calibration_tokens: options.CalibrationTokens = None,
    exclude: options.Exclude = None,
    weight_only: options.WeightOnly = False,
    output_format: options.Format = DEFAULT_FORMAT,
    device: options.Device = options.DeviceName.auto,
    revision: options.Revision = None,
    cache_dir: options.CacheDir = None,
    offline: options.Offline = False,
    token: options.Token = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Write a verified, self-contained NVFP4 checkpoint."""
    from nibbleflow.files.atomic import require_vacant
    from nibbleflow.quantize.calibration import load_calibration
    from nibbleflow.quantize.options import Recipe
    from nibbleflow.quantize.report import REPORT, read_report
    from nibbleflow.registry.locate import locate

    wanted = Recipe(recipe, tuple(exclude or ()), weight_only, output_format)
    require_vacant(out)
    hub = options.hub_options(revision, cache_dir, offline, token)
    text = load_calibration(calibration, calibration_tokens, hub)
    source = locate(model, store, hub, any_architecture=bool(wanted.modelopt_config))

    from nibbleflow.quantize import run

    manifest = run.quantize(source, out, wanted, text, device.value)
    document = {
        "path": str(out.absolute()),
        "bytes": manifest.size,
        "weight_version": manifest.weight_version,
    }
    rows = [("Checkpoint", str(out.absolute())), ("Size", megabytes(manifest.size)), ("Recipe", recipe)]
    if report := read_report(out):
        document["report"] = str(out.absolute() / REPORT)
        rows += [
            ("Hurt most", f"{entry.output_error:.1%} of the output of {entry.module}")
            for entry in report.worst(3)
        ]
        rows += [("Every tensor", str(document["report"]))]
    rows += [("Note", note) for note in manifest.provenance.notes]
    show(as_json, document | manifest.provenance.model_dump(), rows)
