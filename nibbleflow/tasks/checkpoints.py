"""Getting the source and making the candidates."""

import logging
import shutil
from dataclasses import asdict
from pathlib import Path

from nibbleflow import __version__, settings
from nibbleflow.checkpoint.folder import open_checkpoint
from nibbleflow.checkpoint.manifest import (
    Manifest,
    Provenance,
    build_manifest,
    manifest_faults,
    read_manifest,
)
from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.errors import NibbleflowError, UnreachableError
from nibbleflow.quantize.calibration import Calibration, load_calibration
from nibbleflow.quantize.options import Recipe
from nibbleflow.registry.documents import content_key
from nibbleflow.registry.locate import locate
from nibbleflow.tasks.engines import turn_at
from nibbleflow.tasks.plan import Candidates, Plan, Source
from nibbleflow.tasks.policy import stage

log = logging.getLogger(__name__)


def make_candidates(plan: Plan) -> Candidates:
    """A candidate that the store holds already, made from the same inputs, is not made again."""
    text, source, manifests = calibration(plan), snapshot(plan), []
    for recipe in plan.recipes:
        key = content_key(plan.name, source.version, asdict(recipe), text.texts, text.max_tokens, __version__)
        if not (manifest := find_candidate(plan, key)):
            out = settings.home() / "work" / key  # the same again in a rerun, which carries on from there
            manifest = quantize(source, out, recipe, text, plan)
            upload(plan, key, out, manifest)
        manifests.append(manifest)
    return Candidates(source=source, manifests=manifests)


@stage("load calibration", retry=True)
def calibration(plan: Plan) -> Calibration:
    return load_calibration(plan.calibration, plan.calibration_tokens, plan.hub)


@stage("snapshot", retry=True)
def snapshot(plan: Plan) -> Source:
    found = locate(plan.model, plan.store, plan.hub)
    manifest = build_manifest(checkpoint := open_checkpoint(found.path), Provenance())
    return Source(
        model=found.model,
        commit=found.commit,
        version=manifest.version,
        weight_version=manifest.weight_version,
        size=checkpoint.size,
        folder=found.path,
    )


@stage("find candidate", retry=True)
def find_candidate(plan: Plan, key: str) -> Manifest | None:
    registry = plan.registry
    if not (manifest := registry.documents(plan.name, "builds").recall(key, Manifest)):
        return None
    try:
        registry.resume_draft(plan.name, manifest)
    except UnreachableError:
        raise
    except NibbleflowError as error:
        log.info("The candidate of an earlier run is not whole, so it is made again. %s", error)
        return None
    log.info("The %s candidate is in the store already: %s", manifest.provenance.recipe, manifest.version)
    return manifest


@stage("quantize")
def quantize(source: Source, out: Path, recipe: Recipe, text: Calibration, plan: Plan) -> Manifest:
    from nibbleflow.quantize import run  # imports torch, which deploying a flow has no need of

    if (made := read_manifest(out)) and not manifest_faults(out, made.files):
        return made  # by a run that could not upload it
    shutil.rmtree(out, ignore_errors=True)
    assert source.folder is not None
    with turn_at(plan.device):
        return run.quantize(
            Snapshot(source.model, source.folder, source.commit), out, recipe, text, plan.device
        )


@stage("upload", retry=True)
def upload(plan: Plan, key: str, folder: Path, manifest: Manifest) -> None:
    registry = plan.registry
    builds = registry.documents(plan.name, "builds")
    is_repair = builds.recall(key, Manifest) is not None  # and S3 cannot tell which file is the bad one
    registry.upload_draft(folder, plan.name, manifest, resend=is_repair)
    builds.write(key, manifest)
    registry.keep_as_copy(folder, manifest)
