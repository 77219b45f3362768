"""The steps of a rollout."""

from nibbleflow.checkpoint.manifest import Manifest
from nibbleflow.client.engine_client import EngineClient
from nibbleflow.client.fleet import Replica
from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate import run
from nibbleflow.evaluate.evaluation import Evaluation
from nibbleflow.evaluate.gate import judge
from nibbleflow.evaluate.regrading import regraded
from nibbleflow.evaluate.servers import ModelServer
from nibbleflow.evaluate.task import EvalTask
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.lifecycle.reload_checks import ModelConfiguration, require_harmless
from nibbleflow.lifecycle.rollout_options import RolloutOptions
from nibbleflow.lifecycle.rollouts import ReloadedReplica, Target, find_target, place_for_sglang
from nibbleflow.lifecycle.stored_evaluations import EVALUATIONS, find_intact_evaluation
from nibbleflow.registry.registry import Registry
from nibbleflow.settings import api_key
from nibbleflow.tasks.step import step

REPLY_SECONDS = 1800  # for a reload, or the canary's answers
INFO_SECONDS = 60  # for a server to say what it serves


@step("survey", "{client.url}", retry=True)
def survey(client: EngineClient, reader: EngineClient) -> Replica:
    """Find out what a server is, and what it serves."""
    return Replica.survey(client, reader)


@step("check replicas", retry=True)
def check(options: RolloutOptions, name: str, manifest: Manifest, replicas: list[Replica]) -> Target:
    """Refuse the rollout if a reload could harm any replica, or else say where each finds the version."""
    target = find_target(options, name, manifest, replicas)
    version = ModelConfiguration.from_store(Registry(options.store), name, manifest)
    require_harmless(options, version, [replica for replica in replicas if not target.is_served_by(replica)])
    return target


@step("place checkpoint", retry=True)
def place(options: RolloutOptions, name: str, manifest: Manifest, target: Target) -> Target:
    """Put the version where every one of the replicas can load it."""
    if target.for_sglang:
        place_for_sglang(options, name, manifest)
    return target


@step("find evaluation", "of the release", retry=True)
def find_reference(
    options: ReleaseOptions, manifest: Manifest, task: EvalTask, canary: Replica
) -> Evaluation | None:
    """Return what the gate saw of this version, if it was asked the canary's questions in the same way.

    What it saw on the canary's own kind of engine is preferred.
    """
    evaluations = Registry(options.store).documents(options.name, f"{EVALUATIONS}/{manifest.version}")
    is_emulated = options.emulate_w4a4 if canary.emulate_w4a4 is None else canary.emulate_w4a4
    from_another_engine = None
    for key in evaluations.names():
        evaluation = find_intact_evaluation(evaluations, key)
        excerpt = evaluation.restrict_to_task(task) if evaluation else None
        if excerpt and excerpt.emulate_w4a4 == is_emulated:
            excerpt = regraded(excerpt, task)
            if excerpt.server_kind == canary.server.kind:
                return excerpt
            from_another_engine = from_another_engine or excerpt
    return from_another_engine


@step("reload", "{replica.client.url}", retry=True)
def reload(replica: Replica, target: Target, after: object = None) -> ReloadedReplica:
    """Move one replica to the version. `after` is a result that allowed it, for Prefect's graph."""
    seconds = replica.reload_to(target.path_for(replica), target.weight_version)
    return ReloadedReplica(replica.client, seconds)


@step("evaluate", "{role}")
def evaluate(role: str, replica: Replica | ReloadedReplica, task: EvalTask) -> Evaluation:
    """Ask a replica the canary's questions, and mark its answers as a stored reference's are marked."""
    with ModelServer(replica.client.url, api_key(), timeout=REPLY_SECONDS) as server:
        return regraded(run.evaluate(server, task), task)


@step("gate", "canary")
def gate(options: ReleaseOptions, canary: Evaluation, reference_name: str, reference: Evaluation) -> str:
    """Raise only on a fail, because so few questions can prove damage but not its absence."""
    verdict = judge(canary, {reference_name: reference}, options, with_fidelity=bool(reference.probe))
    if verdict.outcome == "fail":
        raise NibbleflowError(f"The canary {canary.model} failed: {verdict.reason}.")
    kl = "KL not measured" if verdict.kl is None else f"KL {verdict.kl:.3f}"
    if not canary.has_labels:
        return f"{canary.total} replies, compared with those of {reference_name}; {kl}"
    return f"{canary.correct} of {canary.total} right, against {reference.correct} for {reference_name}; {kl}"
