"""The steps of a rollout."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nibbleflow.checkpoint.manifest import Manifest, manifest_faults
from nibbleflow.client.engine_client import EngineClient
from nibbleflow.client.fleet import Replica
from nibbleflow.errors import CheckpointError, NibbleflowError, UsageError
from nibbleflow.evaluate import run
from nibbleflow.evaluate.evaluation import Evaluation
from nibbleflow.evaluate.gate import judge
from nibbleflow.evaluate.results import Result
from nibbleflow.evaluate.servers import ModelServer
from nibbleflow.evaluate.task import EvalTask
from nibbleflow.registry.registry import version_key
from nibbleflow.settings import DEFAULT_RECIPE, admin_key, api_key
from nibbleflow.tasks.plan import Plan
from nibbleflow.tasks.policy import stage
from nibbleflow.tasks.releases import plan_like

CANARY_TEXTS = 8
RELOAD_SECONDS = 1800


@dataclass(frozen=True)
class Target:
    """A version, and where each kind of server finds it."""

    weight_version: str
    for_ours: str
    for_sglang: str | None

    def path_for(self, member: Replica) -> str:
        return self.for_ours if member.is_ours else self.for_sglang or ""

    def is_served_by(self, member: Replica) -> bool:
        return (member.model_path, member.weight_version) == (self.path_for(member), self.weight_version)


def shortened(release: Result | None, changes: dict[str, Any]) -> Plan:
    """The first of the release's questions and texts."""
    most = {"num_questions": changes["num_questions"], "fidelity_texts": CANARY_TEXTS}
    if release:
        texts = min((found.texts for found in release.verdict.divergences.values()), default=0)
        asked = release.candidate.total // release.candidate.protocol.trials
        most = {
            "num_questions": min(most["num_questions"], asked),
            "fidelity_texts": min(CANARY_TEXTS, texts),
        }
    return plan_like(release, changes | most | {"recipe": DEFAULT_RECIPE})


def connect(stack: ExitStack, url: str) -> Replica:
    keys = admin_key(), api_key()
    return survey(*(stack.enter_context(EngineClient(url, key, RELOAD_SECONDS)) for key in keys))


@stage("survey", retry=True)
def survey(client: EngineClient, reader: EngineClient) -> Replica:
    return Replica.survey(client, reader)


@stage("place checkpoint", retry=True)
def place(
    plan: Plan, manifest: Manifest, for_sglang: bool, shared_folder: str | None, server_folder: str | None
) -> Target:
    """SGLang checks nothing as it loads, so its folder is checked here."""
    registry, name, version = plan.registry, plan.name, manifest.version
    target = Target(manifest.weight_version, registry.location(name, version), None)
    if not for_sglang:
        return target
    folder = None if server_folder else registry.storage.local_path(version_key(name, version))
    if shared_folder:
        folder = Path(shared_folder).expanduser().absolute() / name / version
        if not folder.exists():
            registry.pull(name, manifest, folder)
    if not folder:
        raise UsageError("SGLang loads from a folder that its host can see. Name one with --shared-folder.")
    if faults := manifest_faults(folder, manifest.files):
        raise CheckpointError(folder, faults, "No server was touched.")
    return replace(
        target, for_sglang=f"{server_folder.rstrip('/')}/{name}/{version}" if server_folder else str(folder)
    )


@stage("find reference", retry=True)
def reference_for(plan: Plan, version: str, task: EvalTask, canary: Replica) -> dict[str, Evaluation]:
    """What the gate saw of this version, if it was asked the same; else what the canary answers now."""
    kept = plan.registry.documents(plan.name, f"evaluations/{version}")
    known = (kept.recall(name, Evaluation) for name in kept.names())
    alike = [part for found in known if found and (part := found.excerpt(task))]
    emulated = plan.emulate_w4a4 if canary.emulate_w4a4 is None else canary.emulate_w4a4
    if same := [found for found in alike if found.emulate_w4a4 == emulated]:
        return {"its release": same[0]}
    return {"the old version": _ask(canary, replace(task, texts={}))}


@stage("check canary")
def check_canary(plan: Plan, task: EvalTask, canary: Replica, reference: dict[str, Evaluation]) -> str:
    """So few questions can prove damage but not its absence, so only a fail stops the rollout."""
    (before,) = reference.values()
    found = _ask(canary, task if before.probe else replace(task, texts={}))
    verdict = judge(found, reference, plan, with_fidelity=bool(before.probe))
    if verdict.outcome == "fail":
        raise NibbleflowError(f"The canary {canary.client.url} failed: {verdict.reason}.")
    kl = "KL not measured" if verdict.kl is None else f"KL {verdict.kl:.3f}"
    return (
        f"{found.correct} of {found.total} right, against {before.correct} for {next(iter(reference))}; {kl}"
    )


@stage("reload", retry=True)
def move(member: Replica, target: Target) -> str:
    return f"reloaded in {member.move_to(target.path_for(member), target.weight_version):.1f} s"


def move_back(members: list[Replica], there_before: list[Replica]) -> str:
    """Every one is tried, whatever becomes of the others. Not a task: it also runs after a cancel."""
    stuck = [f"{member.client.url} was on this version before, and stays." for member in there_before]
    for member in reversed(members):
        try:
            member.move_back()
        except NibbleflowError as error:
            stuck.append(f"{member.client.url} could NOT be taken back: {error}")
    return " ".join(stuck) or "Every engine is back on its old weights."


def _ask(member: Replica, task: EvalTask) -> Evaluation:
    with ModelServer(member.client.url, api_key(), timeout=RELOAD_SECONDS) as server:
        return run.evaluate(server, task)
