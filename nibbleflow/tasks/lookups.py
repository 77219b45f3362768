"""The steps that only read the store."""

from pathlib import PurePosixPath

from nibbleflow.checkpoint.manifest import Manifest
from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate.results import Result
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.lifecycle.records import Job, ResultKey, Source
from nibbleflow.registry.aliases import Move
from nibbleflow.registry.registry import Registry
from nibbleflow.tasks.step import step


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


@step("read result", retry=True)
def read_result(options: ReleaseOptions, key: ResultKey) -> Result:
    """Read a result back, so that only one that is really stored can move the alias."""
    return Registry(options.store).results(options.name, key.version).require(key.name, Result)


@step("find source", "of {options.name}", retry=True)
def find_source(options: ReleaseOptions, release: Result) -> Source:
    """Read the record of a release's source."""
    assert release.source_version is not None
    return Registry(options.store).documents(options.name, "sources").require(release.source_version, Source)


@step("list judged revisions", "of {options.name}", retry=True)
def list_judged_revisions(options: ReleaseOptions) -> list[str]:
    """List the source's commits and content versions that a release has judged for this alias."""
    return Registry(options.store).documents(options.name, f"sources/{options.alias}").names()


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
    """Return the latest result of a version."""
    results = Registry(store).results(name, manifest.version)
    keys = results.names()
    return results.require(keys[-1], Result) if keys else None


@step("find release", "of {name}@{alias}", retry=True)
def find_release_behind(store: str | None, name: str, alias: str) -> Result | None:
    """Return the release that moved the alias last. A laxer trial under another alias does not count."""
    registry = Registry(store)
    for move in reversed(registry.aliases(name).history()):
        if move.alias != alias:
            continue
        results = registry.results(name, move.version)
        if move.evidence:
            return results.require(PurePosixPath(move.evidence).stem, Result)
        for key in reversed(results.names()):
            result = results.require(key, Result)
            if result.alias == alias:
                return result
    return None
