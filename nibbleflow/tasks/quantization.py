"""The steps that make a candidate, or find it already made."""

import logging
import shutil

from nibbleflow.checkpoint.manifest import Manifest, read_manifest
from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.errors import CheckpointError
from nibbleflow.lifecycle.builds import BUILDS, Build
from nibbleflow.lifecycle.engine_slot import device_lock
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.quantize.measurements import Measurements
from nibbleflow.registry.copies import is_whole
from nibbleflow.registry.registry import Registry
from nibbleflow.tasks.step import step

log = logging.getLogger(__name__)


@step("find", "candidate {build.recipe.name}", retry=True)
def find_candidate(options: ReleaseOptions, build: Build) -> Manifest | None:
    """Return the candidate of an equal build, if the store holds it whole."""
    return _stored_candidate(options, build)


@step("quantize", "candidate {build.recipe.name}")
def quantize(options: ReleaseOptions, build: Build, measured: Measurements | None = None) -> Manifest:
    """Write the candidate into the build's folder, unless another release has made it meanwhile."""
    from nibbleflow.quantize import run  # imports torch, which deploying a flow has no need of

    source = build.source
    assert source.folder is not None
    snapshot = Snapshot(source.model, source.folder, source.commit, lineage=source.lineage)
    with build.lock():
        # Another release may have made it meanwhile, or an earlier run that could not upload it.
        if is_whole(build.folder) and (manifest := read_manifest(build.folder)):
            return manifest
        shutil.rmtree(build.folder, ignore_errors=True)
        if manifest := _stored_candidate(options, build):
            return manifest
        with device_lock(options.device):
            return run.quantize(
                snapshot, build.folder, build.recipe, build.calibration, options.device, measured
            )


@step("upload", "candidate {build.recipe.name}", retry=True)
def upload(options: ReleaseOptions, build: Build, manifest: Manifest) -> Manifest:
    """Put the candidate's files into the store, where they are not yet a version."""
    registry = Registry(options.store)
    builds = registry.documents(options.name, BUILDS)
    with build.lock():
        if not build.folder.exists():  # another release has uploaded it, and taken the folder
            registry.resume_draft(options.name, manifest)
            return manifest
        # A repair sends every file again, since S3 cannot tell which one is bad.
        is_repair = builds.read_if_intact(build.key, Manifest) is not None
        registry.upload_draft(build.folder, options.name, manifest, resend=is_repair)
        builds.write(build.key, manifest)
        registry.keep_as_copy(build.folder, manifest)
    return manifest


def _stored_candidate(options: ReleaseOptions, build: Build) -> Manifest | None:
    registry = Registry(options.store)
    manifest = registry.documents(options.name, BUILDS).read_if_intact(build.key, Manifest)
    if not manifest:
        return None
    try:
        registry.resume_draft(options.name, manifest)
    except CheckpointError as error:
        log.info("The candidate of an earlier run is not whole, so it is made again. %s", error)
        return None
    log.info("The %s candidate is in the store already: %s", manifest.provenance.recipe, manifest.version)
    return manifest
