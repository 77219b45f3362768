"""Reads a release's settings from a TOML file, whose keys are the flow's parameters."""

import os
import re
import tomllib
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

from nibbleflow.errors import NibbleflowError, UsageError
from nibbleflow.evaluate.options import SuiteOptions
from nibbleflow.files.tables import read_text
from nibbleflow.lifecycle.options import AUTO_SHARE, ReleaseOptions
from nibbleflow.lifecycle.paths import MODELS, anchor_scorers, rewrite_data_files, rewrite_options
from nibbleflow.options.base import Options, declared_options

SECRET_KEY = re.compile(r"(hf_|hub_)?token|aws_.*|.*(api_key|access_key|secret|password).*")
ONLY_FLAGS = ("config", "dry_run", "report", "summary", "json")
VARIABLE = re.compile(r"\$[{A-Za-z_]|%\w+%")
CONTROL_CHARACTER = re.compile(r"[\x00-\x1f]")
# In a prompt, line ends and tabs are meant.
CONTROL_CHARACTER_IN_PROMPT = re.compile(r"[\x00-\x08\x0b-\x1f]")
BACKSLASH_REMEDY = "Write paths with /, and put other text that has a backslash in 'single quotes'."


def read_settings(path: Path) -> dict[str, Any]:
    """Return the checked values that the file gives, with their paths made absolute."""
    try:
        text = read_text(path)
    except NibbleflowError as error:
        raise UsageError(str(error)) from None
    values = _parse(path, text)
    try:
        return _anchor_paths(_check_release(values), path.absolute().parent)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _parse(path: Path, text: str) -> dict[str, Any]:
    """Parse TOML. An error names its line, but does not quote it, since it might hold a secret."""
    try:
        return tomllib.loads(text + "\n")
    except RecursionError:
        raise UsageError(f"{path}: not valid TOML (nested too deeply).") from None
    except ValueError as error:
        cause, _, position = str(error).partition(" (at ")
    lines = text.rstrip("\n").split("\n")
    found = re.match(r"line (\d+)", position)
    number = min(int(found[1]), len(lines)) if found else len(lines)
    if not found:
        remedy = " A quote or a bracket may still be open at the end of the file."
    elif "\\" in lines[number - 1]:
        remedy = f" {BACKSLASH_REMEDY}"
    elif not lines[number - 1].replace("\t", " ").isprintable():
        remedy = " The line has an invisible character, such as a no-break space. Type it again."
    elif cause == "Invalid value":
        remedy = ' Text needs "straight quotes", and a switch is true or false.'
    elif cause == "Cannot overwrite a value":
        remedy = " This key has been set before."
    else:
        remedy = ""
    raise UsageError(f"{path}, line {number}: not valid TOML ({cause}).{remedy}")


def _check_release(values: dict[str, Any]) -> dict[str, Any]:
    if not values:
        raise UsageError("It holds no settings.")
    values = dict(values)
    recipes = values.get("recipe")
    if recipes and isinstance(recipes, list) and all(isinstance(recipe, str) for recipe in recipes):
        values["recipe"] = ",".join(recipes)
    share = values.get("fp8_share")
    if isinstance(share, str) and share != AUTO_SHARE:
        raise UsageError(f'fp8_share must be a number without quotes, or "{AUTO_SHARE}", not {share!r}.')
    suites = values.pop("suite", [])
    if not isinstance(suites, list) or not all(isinstance(suite, dict) for suite in suites):
        raise UsageError("Begin each suite with the line [[suite]], and put its keys below that.")
    checked = _check_table(values, ReleaseOptions)
    if suites:
        checked["suite"] = [_check_suite(number, suite) for number, suite in enumerate(suites, 1)]
    return checked


def _check_suite(number: int, values: dict[str, Any]) -> dict[str, Any]:
    misplaced = declared_options(ReleaseOptions).keys() - declared_options(SuiteOptions).keys()
    try:
        if key := next((key for key in values if key in misplaced), None):
            raise UsageError(f"{key} is a setting of the whole release. Move it above the first [[suite]].")
        return _check_table(values, SuiteOptions)
    except UsageError as error:
        raise UsageError(f"In suite {number}: {error}") from None


def _check_table(values: dict[str, Any], kind: type[Options]) -> dict[str, Any]:
    known = declared_options(kind)
    for key, value in values.items():
        if key not in known and (remedy := _remedy_for_key(key, value, known)):
            raise UsageError(f"There is no option {key!r}. {remedy}")
    checked = kind.checked_values(values)
    for key, value in checked.items():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, str):
                _check_text(key, item)
    return checked


def _remedy_for_key(key: str, value: Any, known: Collection[str]) -> str | None:
    """Explain an unknown key where the most similar name would be the wrong advice."""
    name = key.strip().lower().lstrip("-").replace("-", "_")
    flag = "--" + name.replace("_", "-")
    options = declared_options(ReleaseOptions)
    name = next((option.name for option in options.values() if flag in option.flags), name)
    if name in known:
        return f"Did you mean {name}?"
    if SECRET_KEY.fullmatch(name):
        return "Keep secrets out of this file, and give them in HF_TOKEN and the AWS_* variables."
    if name in ONLY_FLAGS:
        return f"Give {flag} on the command line."
    switch = name.removeprefix("no_")
    if switch in known and switch in options and options[switch].type in (bool, bool | None):
        return f"To turn {switch} off, write {switch} = false."
    if isinstance(value, dict):
        return "The file has no sections but [[suite]], so put these keys at its top."
    return None


def _check_text(key: str, text: str) -> None:
    """Refuse what TOML has made of a Windows path, such as the tab in "data\\test.csv"."""
    if (CONTROL_CHARACTER_IN_PROMPT if key == "system" else CONTROL_CHARACTER).search(text):
        raise UsageError(f"{key} holds a control character, perhaps from a backslash. {BACKSLASH_REMEDY}")
    if not text.strip() and key != "engine_arg":
        raise UsageError(f"{key} is empty. Give it a value, or leave it out.")


def _anchor_paths(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    anchor = partial(_anchor, folder)
    values = rewrite_options(values, ("scorer", "engine_python", *MODELS), _checked_path, ("scorer",))
    values = rewrite_options(values, MODELS, partial(_anchor_model, folder))
    values = rewrite_options(values, ("store", "cache_dir"), anchor)
    if "/" in values.get("engine_python", ""):  # or else it is looked up in PATH
        values["engine_python"] = anchor(values["engine_python"])
    return anchor_scorers(rewrite_data_files(values, anchor), folder)


def _anchor(folder: Path, where: str) -> str:
    """Make a path absolute, whether or not it exists, so that the working folder never has a say."""
    if "://" in _checked_path(where):
        return where
    return str(folder / os.path.expanduser(where))  # noqa: PTH111  # Path's raises for an unknown user


def _anchor_model(folder: Path, model: str) -> str:
    """Anchor a model that is a folder, and leave a hub id or NAME@ALIAS as it is."""
    anchored = _anchor(folder, model)
    is_path = model.startswith(("/", ".", "~")) or model.count("/") > 1 or model.endswith("/")
    if is_path or Path(anchored).exists():
        return anchored
    if Path(model).exists():
        raise UsageError(
            f"{model} is in the working folder, but paths are relative to this file. "
            f"Write {os.path.relpath(model, folder)} if you mean that folder."
        )
    return model


def _checked_path(where: str) -> str:
    """Refuse what would be taken for a folder's name, although it was hardly meant as one."""
    shown = "An address" if "://" in where else f"The path {where}"  # an address might hold keys
    if "\\" in where or re.match(r"[A-Za-z]:/(?!/)", where):
        raise UsageError(f"{shown} is written for Windows. Use /, and make it relative to this file.")
    if VARIABLE.search(where):
        raise UsageError(f"{shown} has a variable, and those are not expanded. Give that setting as a flag.")
    if where != where.strip():
        raise UsageError(f"{shown.strip()} begins or ends with a space.")
    return where
