"""What a release was asked to do, and what its stages hand on."""

import os
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, ValidationInfo, field_validator, model_validator

from nibbleflow import settings
from nibbleflow.checkpoint.manifest import Manifest
from nibbleflow.engine.options import Device
from nibbleflow.evaluate.datasets import NAMED_SETS
from nibbleflow.evaluate.gate import GateOptions
from nibbleflow.evaluate.task import TaskOptions
from nibbleflow.files.hub import HubOptions
from nibbleflow.quantize.options import Recipe
from nibbleflow.registry.names import check_alias, check_name
from nibbleflow.registry.registry import Registry

FILES = ("calibration", "dataset", "shots", "other_text")


class Plan(TaskOptions, GateOptions):
    """The release flow's parameters."""

    model: str
    name: str
    revision: str | None = None
    cache_dir: str | None = None
    offline: bool = False
    recipe: str = settings.DEFAULT_RECIPE
    calibration: str | None = None
    calibration_tokens: int | None = None
    exclude: list[str] | None = None
    weight_only: bool = False
    format: str = settings.DEFAULT_FORMAT
    emulate_w4a4: bool = False
    alias: str = settings.PRODUCTION
    store: str | None = None
    device: Device = "auto"
    tp_size: int = Field(1, ge=1, le=64)
    quantize_on: str | None = None
    evaluate_on: str | None = None

    @field_validator("model", "cache_dir", *FILES)
    @classmethod
    def _anchor(cls, where: str | None, field: ValidationInfo) -> str | None:
        """A nightly run repeats these from another working folder."""
        is_name = field.field_name == "dataset" and where in NAMED_SETS
        is_path = where and not is_name and os.path.exists(os.path.expanduser(where))  # noqa: PTH110, PTH111
        return str(Path(where).expanduser().absolute()) if where and is_path else where

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_name(self.name)
        check_alias(self.alias)
        if len(self.recipes) > 1 and self.fidelity_texts == 0:
            raise ValueError("the best of several recipes is chosen by KL, which needs fidelity texts")
        if self.emulate_w4a4 and (self.weight_only or "W4A16" in self.recipe):
            raise ValueError(
                "4-bit activations are emulated from the scales that a weight-only recipe leaves out"
            )
        return self

    @property
    def recipes(self) -> list[Recipe]:
        names = dict.fromkeys(name.strip() for name in self.recipe.split(","))
        return [Recipe(name, tuple(self.exclude or ()), self.weight_only, self.format) for name in names]

    @property
    def hub(self) -> HubOptions:
        return HubOptions(self.revision, Path(self.cache_dir) if self.cache_dir else None, self.offline)

    @property
    def registry(self) -> Registry:
        return Registry(self.store)


class Source(BaseModel):
    format_version: Literal[1] = 1
    model: str
    commit: str | None
    version: str  # of its content, as in a store
    weight_version: str
    size: int
    folder: Path | None = Field(None, exclude=True)  # on the host that fetched it


class Candidates(BaseModel):
    """Their files are in the store. They become versions when their manifests follow, with results."""

    source: Source
    manifests: list[Manifest]
