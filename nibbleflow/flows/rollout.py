"""Takes running engines to a version: one canary, then the rest, or none."""

from contextlib import ExitStack

from prefect import flow

from nibbleflow import settings
from nibbleflow.client.fleet import check_urls
from nibbleflow.errors import NibbleflowError
from nibbleflow.registry.names import split_reference
from nibbleflow.tasks import artifacts, evaluation, fleet, releases


@flow(name="rollout", flow_run_name="rollout-{reference}", persist_result=False)
def rollout(
    reference: str,
    urls: list[str],
    *,
    shared_folder: str | None = None,
    server_folder: str | None = None,
    num_questions: int = settings.CANARY_QUESTIONS,
    dataset: str | None = None,
    shots: str | None = None,
    num_shots: int | None = None,
    max_new_tokens: int | None = None,
    margin: float | None = None,
    max_kl: float | None = None,
    store: str | None = None,
) -> dict[str, str]:
    """Reload running engines to a version: a canary first, then the rest. On a failure all go back.

    Args:
        reference: NAME@ALIAS or NAME@VERSION.
        urls: The engines, ours or SGLang. The first that is not on the version yet is the canary.
        shared_folder: For SGLang: a folder to pull the version into, which its hosts can see.
        server_folder: That folder's path on those hosts, if it differs.
        num_questions: How many the canary is asked.
        dataset: If not the release's. The same goes for the next five.
        shots: A file of worked examples.
        num_shots: Worked examples in each prompt.
        max_new_tokens: The longest answer.
        margin: Points of accuracy that the canary may lose.
        max_kl: The largest KL divergence of the canary from the release's evaluation.
        store: A folder or s3://BUCKET/PREFIX.
    """
    changes = dict(locals(), name=split_reference(reference)[0])
    urls = check_urls(urls)
    manifest = evaluation.resolve(plan := releases.plan_like(None, changes), split_reference(reference)[1])
    plan = fleet.shortened(releases.release_of(store, plan.name, manifest.version), changes)
    with ExitStack() as stack:
        members = [fleet.connect(stack, url) for url in urls]
        has_sglang = not all(member.is_ours for member in members)
        target = fleet.place(plan, manifest, has_sglang, shared_folder, server_folder)
        behind = [member for member in members if not target.is_served_by(member)]
        canary, task = (behind or members)[0], evaluation.load_task(plan)  # a killed run may not have checked
        before = fleet.reference_for(plan, manifest.version, task, canary)
        outcomes, touched = {"version": manifest.version} | dict.fromkeys(urls, "already there"), []
        try:
            for member in behind or [canary]:
                if behind:
                    touched.append(member)
                    outcomes[member.client.url] = fleet.move(member, target)
                if member is canary:
                    outcomes[member.client.url] += (
                        f"; canary: {fleet.check_canary(plan, task, member, before)}"
                    )
        except BaseException as error:
            undone = fleet.move_back(touched, [member for member in members if member not in behind])
            if isinstance(error, NibbleflowError):
                raise NibbleflowError(f"{error} {undone}") from None
            raise
    artifacts.publish_summary(f"rollout-{plan.name}", None, list(outcomes.items()))
    return outcomes
