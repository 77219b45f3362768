"""One candidate's making: what decides its bytes, and where it is written."""

from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from nibbleflow import settings
from nibbleflow.files.atomic import taking_turns
from nibbleflow.files.code_identity import quantizer_identity
from nibbleflow.lifecycle.records import Source
from nibbleflow.quantize.calibration import Calibration
from nibbleflow.quantize.options import Recipe
from nibbleflow.registry.documents import content_key

BUILDS = "builds"  # the kind of record that leads from a build's key to its candidate


@dataclass(frozen=True)
class Build:
    """A recipe applied to a source, for the model `name` in the store."""

    store: str  # its address
    name: str
    source: Source
    recipe: Recipe
    calibration: Calibration
    is_on_gpu: bool = False  # where a small model also samples calibration text

    @cached_property
    def key(self) -> str:
        """Hash all that decides the candidate, so that an equal build can reuse it."""
        calibration = self.calibration
        tokens = (calibration.texts, calibration.max_tokens, calibration.sampled_tokens, self.is_on_gpu)
        return content_key(self.name, self.source.version, asdict(self.recipe), *tokens, quantizer_identity())

    @property
    def folder(self) -> Path:
        """Return the output folder. It is the same in a rerun, which carries on from there."""
        return settings.home() / "work" / content_key(self.store, self.key)

    def lock(self) -> AbstractContextManager[None]:
        """Make the releases on this host that share the build take turns at its folder."""
        activity = f"making or uploading the same {self.recipe.name} candidate of {self.name}"
        return taking_turns(settings.lock_folder(self.folder.name), activity)
