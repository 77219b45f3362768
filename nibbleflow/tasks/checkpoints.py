"""Getting the source and making the candidate."""

from pathlib import Path

from nibbleflow.checkpoint.hub import HubOptions
from nibbleflow.checkpoint.manifest import Manifest
from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.engine.options import Device
from nibbleflow.quantize.calibration import Calibration
from nibbleflow.quantize.recipes import Recipe
from nibbleflow.registry.locate import locate
from nibbleflow.tasks.policy import stage


@stage("snapshot", retry=True)
def snapshot(model: str, store: str | None, hub: HubOptions) -> Snapshot:
    return locate(model, store, hub)


@stage("quantize")
def quantize(
    source: Snapshot, out: Path, recipe: Recipe, calibration: Calibration, device: Device
) -> Manifest:
    from nibbleflow.quantize import run  # imports torch, which deploying a flow has no need of

    return run.quantize(source, out, recipe, calibration, device)
