"""Reading what is in production, and storing and promoting a candidate."""

import re
from dataclasses import dataclass
from pathlib import Path

from prefect.artifacts import create_table_artifact

from nibbleflow.checkpoint.manifest import Manifest
from nibbleflow.evaluate.results import Release, Result
from nibbleflow.registry.aliases import Move
from nibbleflow.registry.registry import Registry
from nibbleflow.tasks.policy import stage


@dataclass(frozen=True)
class Production:
    store: str | None
    name: str
    move: Move

    def folder(self) -> Path:
        registry = Registry(self.store)
        return registry.checkout(self.name, registry.resolve(self.name, self.move.version))


@stage("find production", retry=True)
def find_production(store: str | None, name: str, alias: str) -> Production | None:
    move = Registry(store).aliases(name).current(alias)
    return Production(store, name, move) if move else None


@stage("store", retry=True)
def store_candidate(store: str | None, folder: Path, manifest: Manifest, result: Result) -> str:
    """Returns the result's key."""
    registry = Registry(store)
    registry.push(folder, result.name, manifest.model_copy(update={"results": result.brief()}))
    return registry.add_result(result.name, result.version, result.model_dump(mode="json"))


@stage("promote")
def promote_if_passed(
    store: str | None, result: Result, evidence: str, production: Production | None
) -> Release:
    """The alias moves only from where it stood when the release began."""
    registry, passed = Registry(store), result.verdict.outcome == "pass"
    aliases, base = registry.aliases(result.name), production.move if production else None
    if passed and not (base and base.version == result.version and aliases.current(result.alias) == base):
        aliases.move(result.alias, result.version, base, result.verdict.reason, evidence)
    release = Release(
        result=result,
        promoted=passed,
        checkpoint_url=registry.location(result.name, result.version),
        result_url=registry.result_url(evidence),
    )
    rows = [{"item": label, "value": value} for label, value in release.summary()]
    create_table_artifact(rows, key=re.sub("[^a-z0-9]", "-", f"release-{result.name}".lower()))
    return release
