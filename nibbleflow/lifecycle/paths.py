"""Knows which of a release's options name a file or a folder, and rewrites them."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from nibbleflow.evaluate.options import (
    AUTO_RESERVE,
    GSM8K_TRAIN,
    NAMED_SETS,
    NO_RESERVE,
    SUITE_FILES,
    anchored_scorer,
)

MODELS = ("model", "base_model", "candidate")
DATA_FILES = ("calibration", "dataset", "shots", "other_text", "reserve")
BUILT_IN_NAMES = {"dataset": NAMED_SETS, "reserve": (AUTO_RESERVE, NO_RESERVE, GSM8K_TRAIN)}

Values = Mapping[str, Any]  # a release's options by name, all of them or some
Rewrite = Callable[[str], str]


def rewrite_options(
    values: Values, names: tuple[str, ...], rewrite: Rewrite, suite_names: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Return the values with the named options rewritten, and those in `suite_names` within each suite."""
    rewritten = dict(values)
    for name in names:
        where = values.get(name)
        if where is not None and where not in BUILT_IN_NAMES.get(name, ()):
            rewritten[name] = rewrite(where)
    if values.get("suite"):
        rewritten["suite"] = [rewrite_options(suite, suite_names, rewrite) for suite in values["suite"]]
    return rewritten


def rewrite_data_files(values: Values, rewrite: Rewrite) -> dict[str, Any]:
    """Return the values with the location of each data file rewritten."""
    return rewrite_options(values, DATA_FILES, rewrite, SUITE_FILES)


def replace_data_files(values: Values, copies: Mapping[str, str]) -> dict[str, Any]:
    """Return the values with each data file that has a copy replaced by that."""
    return rewrite_data_files(values, lambda where: copies.get(where, where))


def list_data_files(values: Values) -> list[str]:
    """List the locations of the data files, each once."""
    found: dict[str, str] = {}
    rewrite_data_files(values, lambda where: found.setdefault(where, where))
    return list(found)


def anchor_scorers(values: Values, folder: Path) -> dict[str, Any]:
    """Return the values with each scorer whose file is found from `folder` named by its absolute path."""
    return rewrite_options(values, ("scorer",), lambda scorer: anchored_scorer(scorer, folder), ("scorer",))
