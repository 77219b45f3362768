"""Takes running engines to a version: one canary, then the rest, or none."""

import logging
from contextlib import ExitStack

from nibbleflow import settings
from nibbleflow.client.engine_client import EngineClient
from nibbleflow.client.fleet import Replica, check_urls
from nibbleflow.errors import NibbleflowError
from nibbleflow.flows.definition import flow
from nibbleflow.flows.references import with_source_replies
from nibbleflow.lifecycle.rollout_options import RolloutOptions
from nibbleflow.lifecycle.rollouts import ReloadedReplica, canary_options, move_back
from nibbleflow.registry.names import split_reference
from nibbleflow.tasks import artifacts, fleet, inputs, lookups

log = logging.getLogger(__name__)


@flow("rollout", "rollout-{reference}")
def rollout(options: RolloutOptions) -> dict[str, str]:
    """Reload running engines to a version: a canary first, then the rest. On a failure all go back."""
    name, selector = split_reference(options.reference)
    urls = check_urls(options.urls)
    manifest = lookups.read_manifest(options.store, name, selector)
    release = lookups.find_release_of(options.store, name, manifest)
    asked = canary_options(options, name, release)
    with ExitStack() as connections:
        replicas = [_survey(connections, url) for url in urls]
        target = fleet.check(options, name, manifest, replicas)
        target = fleet.place(options, name, manifest, target)
        behind = [replica for replica in replicas if not target.is_served_by(replica)]
        canary = (behind or replicas)[0]  # with none behind, a killed run may have left one unchecked

        task = with_source_replies(inputs.load_questions(asked), release.source if release else None)
        reference_name = "its release"
        reference = fleet.find_reference(asked, manifest, task, canary)
        if not reference:
            reference_name = "the old version"
            reference = fleet.evaluate("old version", canary, task.without_fidelity())
        if not reference.probe:
            task = task.without_fidelity()

        outcomes = {"version": manifest.version} | dict.fromkeys(urls, "already there")
        moved: list[Replica] = []

        def reload(replica: Replica, after: object = None) -> ReloadedReplica:
            moved.append(replica)  # first, because a failed reload may have changed it
            reloaded = fleet.reload(replica, target, after)
            outcomes[replica.client.url] = f"reloaded in {reloaded.seconds:.1f} s"
            return reloaded

        try:
            answers = fleet.evaluate("canary", reload(canary) if behind else canary, task)
            verdict = fleet.gate(asked, answers, reference_name, reference)
            outcomes[canary.client.url] += f"; canary: {verdict}"
            for replica in behind[1:]:
                reload(replica, after=verdict)
        except BaseException as error:
            undone = move_back(moved, [replica for replica in replicas if replica not in behind])
            if isinstance(error, NibbleflowError):
                raise NibbleflowError(f"{error} {undone}") from None
            log.warning("The rollout was interrupted. %s", undone)
            raise
    artifacts.publish_summary(f"rollout-{name}", None, list(outcomes.items()))
    return outcomes


def _survey(connections: ExitStack, url: str) -> Replica:
    client = connections.enter_context(EngineClient(url, settings.admin_key(), fleet.REPLY_SECONDS))
    reader = connections.enter_context(EngineClient(url, settings.api_key(), fleet.INFO_SECONDS))
    return fleet.survey(client, reader)
