"""A model that a flow evaluates, and the key under which its evaluation is reused."""

from dataclasses import dataclass
from typing import Self

from nibbleflow.checkpoint.manifest import Manifest
from nibbleflow.client.launchers import launcher_for
from nibbleflow.evaluate.task import EvalTask
from nibbleflow.files.code_identity import evaluator_identity
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.lifecycle.records import Source
from nibbleflow.registry.documents import content_key


@dataclass(frozen=True)
class ModelUnderTest:
    """A source or a stored version. Its files are fetched only if it has to be evaluated."""

    role: str  # names its steps in Prefect: "source", "production", "candidate gptq"
    label: str  # names it in results
    origin: Source | Manifest

    @classmethod
    def from_source(cls, source: Source, role: str = "source") -> Self:
        """Describe a release's source."""
        return cls(role, source.model, source)

    @classmethod
    def from_store(cls, name: str, manifest: Manifest, role: str) -> Self:
        """Describe a version of the model `name`."""
        return cls(role, f"{name}@{manifest.version}", manifest)

    def evaluation_key(self, options: ReleaseOptions, task: EvalTask) -> str:
        """Hash all that decides its answers. Another engine, or other devices, round differently."""
        is_emulated = options.emulate_w4a4 and isinstance(self.origin, Manifest)
        engine = launcher_for(options).identity()
        conditions = content_key(task.reuse_conditions, is_emulated, engine, evaluator_identity())
        return f"{self.origin.version}/{conditions}"
