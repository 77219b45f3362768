"""Looks up how earlier releases were made, so that later flows ask the same questions."""

from pathlib import PurePosixPath
from typing import Any

from nibbleflow.evaluate.results import Result
from nibbleflow.registry.registry import Registry
from nibbleflow.tasks.plan import Plan
from nibbleflow.tasks.policy import stage


@stage("find release", retry=True)
def release_of(store: str | None, name: str, version: str) -> Result | None:
    kept = Registry(store).results(name, version)
    return kept.require(names[-1], Result) if (names := kept.names()) else None


@stage("find release", retry=True)
def release_behind(store: str | None, name: str, alias: str) -> Result | None:
    """The one that moved the alias last. A trial under another alias, with a laxer gate, must not count."""
    registry = Registry(store)
    for move in (move for move in registry.aliases(name).history()[::-1] if move.alias == alias):
        kept = registry.results(name, move.version)
        if move.evidence:
            return kept.require(PurePosixPath(move.evidence).stem, Result)
        results = (kept.require(result, Result) for result in kept.names()[::-1])
        if forced := next((result for result in results if result.alias == alias), None):
            return forced
    return None


def plan_like(release: Result | None, changes: dict[str, Any]) -> Plan:
    """A change of None leaves the release's value."""
    values: dict[str, Any] = {"model": ""}
    if release:
        asked = release.candidate  # all that a result of format version 1 has
        values = release.parameters or {
            **release.model_dump(include={"model", "recipe"}),
            **asked.model_dump(include={"dataset", "num_shots", "max_new_tokens"}),
            "num_questions": asked.total,
            "margin": release.verdict.margin,
        }
    here = {"store": None, "device": "auto", "cache_dir": None, "offline": False}  # were that host's
    return Plan(**values | here | {name: value for name, value in changes.items() if value is not None})
