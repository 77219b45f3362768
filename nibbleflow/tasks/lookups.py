"""The steps that only read the store."""

import logging
from pathlib import Path, PurePosixPath

from nibbleflow.checkpoint.description import CONFIG, QUANT_CONFIG
from nibbleflow.checkpoint.manifest import Manifest
from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate.results import Result
from nibbleflow.files.small import parse_json
from nibbleflow.formats.declaration import read_quantization
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.lifecycle.records import SOURCES, Job, ResultKey, Source
from nibbleflow.registry.aliases import Move
from nibbleflow.registry.documents import DamagedRecordError
from nibbleflow.registry.registry import Registry
from nibbleflow.tasks.step import step

log = logging.getLogger(__name__)


@step("find production", retry=True)
def find_production(options: ReleaseOptions) -> Move | None:
    """Return the alias's last move, or None before a first release."""
    return Registry(options.store).aliases(options.name).current(options.alias)


@step("read manifest", "of production", retry=True)
def read_production(job: Job) -> Manifest:
    """Read the manifest of the version that the alias named when the release began."""
    assert job.production is not None
    return Registry(job.plan.store).resolve(job.plan.name, job.production)


@step("read manifest", "of {name}@{selector}", retry=True)
def read_manifest(store: str | None, name: str, selector: str) -> Manifest:
    """Read the manifest of a version or an alias."""
    return Registry(store).resolve(name, selector)


@step("read format", "of candidate {manifest.provenance.recipe}", retry=True)
def has_activation_scales(options: ReleaseOptions, manifest: Manifest) -> bool:
    """Say whether a candidate's configuration declares scales for 4-bit activations."""
    registry = Registry(options.store)
    config, quant_config = (
        parse_json(Path(), name, registry.read_file(options.name, manifest, name) or b"{}")
        for name in (CONFIG, QUANT_CONFIG)
    )
    declaration = read_quantization(config, quant_config)
    return bool(declaration and declaration.has_input_scales)


@step("read result", retry=True)
def read_result(options: ReleaseOptions, key: ResultKey) -> Result:
    """Read a result back, so that only one that is really stored can move the alias."""
    return Registry(options.store).results(options.name, key.version).require(key.name, Result)


@step("find source", "of {options.name}", retry=True)
def find_source(options: ReleaseOptions, release: Result) -> Source:
    """Read the record of a release's source."""
    assert release.source_version is not None
    return Registry(options.store).documents(options.name, SOURCES).require(release.source_version, Source)


@step("list judged revisions", "of {options.name}", retry=True)
def list_judged_revisions(options: ReleaseOptions) -> list[str]:
    """List the source's commits and content versions that were judged for this alias, or served under it."""
    registry = Registry(options.store)
    revisions = registry.documents(options.name, f"sources/{options.alias}").names()
    # --no-promote leaves no such mark, yet its candidate may have been promoted by hand and rolled back.
    history = registry.aliases(options.name).history()
    for version in {move.version for move in history if move.alias == options.alias}:
        results = registry.results(options.name, version)
        for key in results.timeline()[-1:]:
            if result := results.read_if_intact(key, Result):
                revisions += filter(None, (result.source_version, result.commit))
    return revisions


@step("list models", retry=True)
def list_models(store: str | None, alias: str) -> list[str]:
    """List the models that have the alias."""
    registry = Registry(store)
    names = [name for name in registry.names() if alias in registry.aliases(name).names()]
    if not names:
        raise NibbleflowError(f"No model in {registry.url} has the alias {alias}. Release one first.")
    return names


@step("find release", "of {name}@{manifest.version}", retry=True)
def find_release_of(store: str | None, name: str, manifest: Manifest) -> Result | None:
    """Return the latest result of a version that can be read."""
    results = Registry(store).results(name, manifest.version)
    intact = (results.read_if_intact(key, Result) for key in reversed(results.timeline()))
    return next(filter(None, intact), None)


@step("find release", "of {name}@{alias}", retry=True)
def find_release_behind(store: str | None, name: str, alias: str) -> Result | None:
    """Return the release that moved the alias last. A laxer trial under another alias does not count.

    If its result cannot be read, another release of that version to this alias stands in.
    """
    registry = Registry(store)
    aliases = registry.aliases(name)
    aliases.current(alias)  # raises if it is damaged, so that no earlier release passes for the last
    for move in reversed(aliases.history()):
        if move.alias != alias:
            continue
        results = registry.results(name, move.version)
        evidence = [PurePosixPath(move.evidence).stem] if move.evidence else []
        damage = None
        for key in dict.fromkeys([*evidence, *reversed(results.timeline())]):
            try:
                result = results.require(key, Result)
            except DamagedRecordError as error:
                log.warning("%s", error)
                damage = damage or error
                continue
            if key in evidence or result.alias == alias:
                return result
        if damage:
            raise NibbleflowError(
                f"{damage} It says what {name}@{alias} is asked. Restore it, or release the model again."
            )
    return None
