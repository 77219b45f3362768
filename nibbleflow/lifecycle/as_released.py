"""Recovers the options of an earlier release, so that later flows ask the same questions."""

from typing import Any

from nibbleflow.evaluate.results import Result
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.lifecycle.paths import replace_data_files
from nibbleflow.options.base import declared_options
from nibbleflow.registry.inputs import copy_urls
from nibbleflow.registry.registry import Registry

HOST_OPTIONS = ("store", "device", "cache_dir", "offline")  # were true only of the host that released
PEER_OPTIONS = ("engine_python", "engine_arg")  # were true only of the engine that released


def options_as_released(release: Result | None, changes: dict[str, Any]) -> ReleaseOptions:
    """Apply changes to a release's options, or to the defaults. A change of None changes nothing.

    The data files are the store's copies. --no-promote held for that one release, and is not carried over.
    """
    values = _stored_values(release) if release else {"model": ""}
    declared = declared_options(ReleaseOptions)
    values |= {name: declared[name].default for name in (*HOST_OPTIONS, "promote")}
    if release and release.stored_files:
        values = replace_data_files(values, copy_urls(Registry(changes.get("store")), release.stored_files))
    if changes.get("engine") not in (None, values.get("engine")):
        values |= dict.fromkeys(PEER_OPTIONS)
    values |= {name: value for name, value in changes.items() if value is not None}
    return ReleaseOptions.from_values(values)


def _stored_values(release: Result) -> dict[str, Any]:
    if release.parameters:
        return dict(release.parameters)
    # This is all that a result of format version 1 has.
    return {
        "model": release.model,
        "recipe": release.recipe,
        "dataset": release.candidate.dataset,
        "num_shots": release.candidate.num_shots,
        "max_new_tokens": release.candidate.max_new_tokens,
        "num_questions": release.candidate.total,
        "margin": release.verdict.margin,
    }
