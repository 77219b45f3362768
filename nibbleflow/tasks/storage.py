"""Reading what is in production, and storing and promoting a candidate."""

from nibbleflow.evaluate.report import report_page
from nibbleflow.evaluate.results import Release, Result
from nibbleflow.registry import promotion
from nibbleflow.registry.aliases import Cause, Move
from nibbleflow.registry.documents import fresh_key
from nibbleflow.registry.names import split_reference
from nibbleflow.registry.registry import Registry
from nibbleflow.tasks.artifacts import publish_summary
from nibbleflow.tasks.plan import Candidates, Plan
from nibbleflow.tasks.policy import stage


@stage("find production", retry=True)
def find_production(plan: Plan) -> Move | None:
    return plan.registry.aliases(plan.name).current(plan.alias)


@stage("find production", retry=True)
def require_alias(store: str | None, name: str, alias: str) -> str:
    return Registry(store).resolve(name, alias).version


@stage("promote", retry=True)
def promote(
    store: str | None, reference: str, alias: str, force: bool, reason: str | None, only_from: str | None
) -> Move:
    because = promotion.forced_because(force, reason)
    return promotion.promote(Registry(store), *split_reference(reference), alias, because, only_from)


@stage("store", retry=True)
def store_results(plan: Plan, candidates: Candidates, results: list[Result]) -> tuple[str, str]:
    """Makes each candidate a version. Returns the first one's version, and the name of its result."""
    registry, name = plan.registry, fresh_key()
    manifests = {manifest.version: manifest for manifest in candidates.manifests}
    for result in results:
        kept = registry.results(plan.name, result.version)
        kept.write_page(name, report_page(result, f"{plan.name}@{result.version}", result.facts()))
        kept.write(name, result.stored())
        registry.publish(plan.name, manifests[result.version].model_copy(update={"results": result.brief()}))
    registry.documents(plan.name, "sources").write(candidates.source.version, candidates.source)
    return results[0].version, name


@stage("promote", retry=True)
def promote_if_passed(plan: Plan, version: str, result_name: str, base: Move | None) -> Release:
    """The alias moves only from where it stood when the release began."""
    registry = plan.registry
    kept = registry.results(plan.name, version)
    result = kept.require(result_name, Result)
    if passed := result.verdict.outcome == "pass":
        cause = Cause(result.verdict.reason, f"{kept.root}/{result_name}.json")
        promotion.move(registry, plan.name, plan.alias, version, base, cause)
    for revision in filter(None, (result.source_version, result.commit)):  # until now, nightly retries
        judged = {"format_version": 1, "version": version, "result": result_name}
        registry.documents(plan.name, f"sources/{plan.alias}").write(revision, judged)
    for rival in result.rivals:
        registry.end_draft(plan.name, rival.version)
    release = Release(
        result=result,
        promoted=passed,
        checkpoint_url=registry.location(plan.name, version),
        result_url=kept.url(f"{result_name}.json"),
        report_url=kept.url(f"{result_name}.html"),
    )
    publish_summary(f"release-{plan.name}", result.verdict, release.summary())
    return release
