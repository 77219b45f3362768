"""What a rollout asks its canary, where each server finds the version, and how all go back."""

from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nibbleflow.checkpoint.manifest import Manifest, manifest_faults
from nibbleflow.client.engine_client import EngineClient
from nibbleflow.client.fleet import Replica
from nibbleflow.errors import CheckpointError, UsageError
from nibbleflow.evaluate.results import Result
from nibbleflow.lifecycle.as_released import options_as_released
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.lifecycle.rollout_options import RolloutOptions
from nibbleflow.quantize.options import QuantizeOptions
from nibbleflow.registry.registry import Registry, version_key

CANARY_TEXTS = 8


@dataclass(frozen=True)
class Target:
    """A version, and where each kind of server finds it."""

    weight_version: str
    for_nibbleflow: str
    for_sglang: str | None

    def path_for(self, replica: Replica) -> str:
        """Return the model path to send to this replica."""
        return self.for_nibbleflow if replica.is_nibbleflow else self.for_sglang or ""

    def is_served_by(self, replica: Replica) -> bool:
        """Say whether the replica was on this version when it was surveyed."""
        return replica.model_path == self.path_for(replica) and replica.weight_version == self.weight_version


@dataclass(frozen=True)
class ReloadedReplica:
    """A replica that now serves the target."""

    client: EngineClient
    seconds: float


def canary_options(options: RolloutOptions, name: str, release: Result | None) -> ReleaseOptions:
    """Shorten the release's evaluation to the first of its questions and fidelity texts."""
    num_questions = options.num_questions
    num_texts = CANARY_TEXTS
    if release:
        released_questions = release.candidate.total // release.candidate.protocol.trials
        released_texts = min(
            (divergence.texts for divergence in release.verdict.divergences.values()), default=0
        )
        num_questions = min(num_questions, released_questions)
        if released_texts or release.candidate.has_labels:  # a task without labels must have texts
            num_texts = min(num_texts, released_texts)
    changes: dict[str, Any] = {
        "name": name,
        "store": options.store,
        "num_questions": num_questions,
        "fidelity_texts": num_texts,
        "suite": [],
        "recipe": QuantizeOptions.recipe,  # several recipes would demand fidelity texts
    }
    return options_as_released(release, options.overrides | changes)


def find_target(options: RolloutOptions, name: str, manifest: Manifest, replicas: list[Replica]) -> Target:
    """Work out where each kind of replica will find the version. Nothing is fetched yet."""
    for_sglang = None
    if not all(replica.is_nibbleflow for replica in replicas):
        for_sglang = str(_folder_for_sglang(options, name, manifest))
        if options.server_folder:
            for_sglang = f"{options.server_folder.rstrip('/')}/{name}/{manifest.version}"
    for_nibbleflow = Registry(options.store).location(name, manifest.version)
    return Target(manifest.weight_version, for_nibbleflow, for_sglang)


def place_for_sglang(options: RolloutOptions, name: str, manifest: Manifest) -> None:
    """Put the version where SGLang's hosts see it. SGLang checks nothing as it loads, so this does."""
    folder = _folder_for_sglang(options, name, manifest)
    if options.shared_folder and not folder.exists():
        Registry(options.store).pull(name, manifest, folder)
    if faults := manifest_faults(folder, manifest.files):
        raise CheckpointError(folder, faults, "No server was touched.")


def _folder_for_sglang(options: RolloutOptions, name: str, manifest: Manifest) -> Path:
    """Return this host's path to the folder that SGLang is to load."""
    if options.shared_folder:
        return Path(options.shared_folder).expanduser().absolute() / name / manifest.version
    folder = Registry(options.store).storage.local_path(version_key(name, manifest.version))
    if not folder or options.server_folder:
        raise UsageError("SGLang loads from a folder that its host can see. Name one with --shared-folder.")
    return folder


def move_back(moved: list[Replica], there_before: list[Replica]) -> str:
    """Take all replicas back at once, whatever becomes of each.

    It is no task, since it runs after a cancel too. Prefect kills the process 30 s after that.
    """
    stuck = [f"{replica.client.url} was on this version before, and stays." for replica in there_before]
    with ThreadPoolExecutor(max(len(moved), 1)) as pool:
        # With the caller's context, so that Prefect files what they log under the flow run.
        attempts = [pool.submit(copy_context().run, replica.move_back) for replica in moved]
    for replica, attempt in zip(moved, attempts, strict=True):
        if error := attempt.exception():
            stuck.append(f"{replica.client.url} could NOT be taken back: {error}")
    return " ".join(stuck) or "Every engine is back on its old weights."
