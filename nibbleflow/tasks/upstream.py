"""Whether a model's source has a revision that was never released."""

from nibbleflow.evaluate.results import Result
from nibbleflow.files.hub import HubRepository
from nibbleflow.tasks import checkpoints
from nibbleflow.tasks.plan import Plan
from nibbleflow.tasks.policy import stage


@stage("check upstream", retry=True)
def new_revision(plan: Plan, last: Result) -> str | None:
    """One that was rejected, or rolled back from, is not new."""
    on_hub = last.commit is not None
    revision = HubRepository(plan.model, plan.hub).commit if on_hub else checkpoints.snapshot(plan).version
    judged = plan.registry.documents(plan.name, f"sources/{plan.alias}").names()
    return None if revision in (last.commit, last.source_version, *judged) else revision
