"""Reads config.json. Each module here adds architectures by listing them as `FAMILIES`."""

import pkgutil
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any

from nibbleflow.errors import NotBuiltInError
from nibbleflow.models.architecture import Architecture, Family, require_causal


@cache
def known_families() -> dict[str, Family]:
    """Return the families that this package's modules list, by `model_type`."""
    modules = (import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return {family.model_type: family for module in modules for family in module.FAMILIES}


def read_architecture(config: dict[str, Any]) -> Architecture:
    """Read the architecture from config.json.

    Raise ValueError for a malformed configuration, and NotBuiltInError for an unknown architecture.
    """
    model_type = config.get("model_type")
    class_names = config.get("architectures") or []
    if not isinstance(model_type, str) or not isinstance(class_names, list):
        raise ValueError("model_type must be a string and architectures a list")
    family = known_families().get(model_type)
    known_names = [family.name, *family.other_names] if family else []
    name = next((name for name in known_names if name in class_names or not class_names), None)
    if family is None or name is None:
        described = ", ".join(map(str, class_names)) or model_type
        raise NotBuiltInError(
            f"Architecture {described} (model_type {model_type!r}) is not supported by the built-in engine, "
            f"which runs {', '.join(known.name for known in known_families().values())}."
        )
    require_causal(config)
    model = replace(family.read(config), name=name, model_type=model_type)
    for layer in model.layers:
        layer.mixer.validate()
        layer.ffn.validate()
    return model
