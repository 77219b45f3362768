"""Looks up how earlier releases were made, so that later flows ask the same questions."""

from typing import Any

from nibbleflow.evaluate.results import Result
from nibbleflow.registry.registry import Registry
from nibbleflow.tasks.plan import Plan
from nibbleflow.tasks.policy import stage


@stage("find release", retry=True)
def release_of(store: str | None, name: str, version: str, alias: str | None = None) -> Result | None:
    """The version's latest result or, if it has none, that of the last version before it under `alias`."""
    registry = Registry(store)
    earlier = (
        [move.version for move in registry.aliases(name).history() if move.alias == alias] if alias else []
    )
    for kept in (registry.results(name, candidate) for candidate in dict.fromkeys([version, *earlier[::-1]])):
        if names := kept.names():
            return kept.require(names[-1], Result)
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
    here = {"store": None, "device": "auto", "cache_dir": None}  # these were about that run's host
    return Plan(**values | here | {name: value for name, value in changes.items() if value is not None})
