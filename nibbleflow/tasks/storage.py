"""The steps that store results and jobs, and move aliases."""

from dataclasses import replace

from nibbleflow.evaluate.report import Heading, report_page
from nibbleflow.evaluate.results import Release, Result
from nibbleflow.lifecycle.options import PromoteOptions, ReleaseOptions, StageOptions
from nibbleflow.lifecycle.records import SOURCES, Candidates, Job, ResultKey
from nibbleflow.lifecycle.results import rank
from nibbleflow.options.commands import command_line
from nibbleflow.quantize.misloads import misload_notes
from nibbleflow.registry import catalog, promotion
from nibbleflow.registry.aliases import Move, MoveCause
from nibbleflow.registry.names import check_name, split_reference
from nibbleflow.registry.registry import Registry
from nibbleflow.tasks.artifacts import publish_summary, publish_verdict
from nibbleflow.tasks.step import step

JOBS = "jobs"


@step("check store", retry=True)
def check_store(options: ReleaseOptions) -> None:
    """Refuse a store that cannot be written, or in which two promotions could both win."""
    Registry(options.store).require_writable(options.name)


@step("store results", retry=True)
def store_results(
    options: ReleaseOptions, candidates: Candidates, results: list[Result], key: str
) -> ResultKey:
    """Make each candidate a version, with its result and report. A retry writes under the same `key`."""
    registry = Registry(options.store)
    manifests = {manifest.version: manifest for manifest in candidates.manifests}
    ranked = rank(results)
    for result in ranked:
        documents = registry.results(options.name, result.version)
        heading = Heading(f"{options.name}@{result.version}", result.time, result.command)
        documents.write_page(key, report_page(result, heading, result.fact_rows()))
        documents.write(key, result.stored())
        catalog.store_headline(registry, options.name, result.version, key)
        registry.publish(
            options.name, manifests[result.version].model_copy(update={"results": result.brief()})
        )
    registry.documents(options.name, SOURCES).write(candidates.source.version, candidates.source)
    return ResultKey(ranked[0].version, key)


@step("promote", "candidate {result.recipe}", retry=True)
def promote_candidate(job: Job, key: ResultKey, result: Result) -> Move:
    """Move the alias to a candidate that passed, but only from where it stood when the release began."""
    options = job.plan
    registry = Registry(options.store)
    evidence = f"{registry.results(options.name, key.version).root}/{key.name}.json"
    cause = MoveCause(result.verdict.reason, evidence)
    return promotion.move(registry, options.name, options.alias, key.version, job.last_move, cause)


@step("finish release", retry=True)
def finish_release(options: ReleaseOptions, key: ResultKey, result: Result, move: Move | None) -> Release:
    """Mark the source as judged, so that nightly stops trying it, and publish the summary."""
    registry = Registry(options.store)
    if options.promote:  # or else a nightly run must still release this source
        judged = {"format_version": 1, "version": key.version, "result": key.name}
        for revision in filter(None, (result.source_version, result.commit)):
            registry.documents(options.name, f"sources/{options.alias}").write(revision, judged)
    for candidate in result.rivals:
        registry.end_draft(options.name, candidate.version)
    documents = registry.results(options.name, key.version)
    release = Release(
        result=result,
        promoted=move is not None,
        checkpoint_url=registry.location(options.name, key.version),
        result_url=documents.url(f"{key.name}.json"),
        report_url=documents.url(f"{key.name}.html"),
        promote_command=None if move else _promote_command(options, result),
        misloads=misload_notes(registry.resolve(options.name, key.version).provenance.notes),
    )
    publish_verdict(result, registry.storage.link(f"{documents.root}/{key.name}.html"))
    publish_summary(f"release-{options.name}", result.verdict, release.summary())
    return release


def _promote_command(options: ReleaseOptions, result: Result) -> str | None:
    """Return the command that promotes a candidate that passed, unless the alias names it already."""
    if result.verdict.outcome != "pass" or result.reload.production == result.version:
        return None
    values = {"reference": f"{result.name}@{result.version}", "alias": options.alias, "store": options.store}
    return command_line(["promote"], PromoteOptions, values)


@step("promote", "{options.reference}", retry=True)
def promote(options: PromoteOptions) -> Move:
    """Move an alias by hand."""
    reason = promotion.check_force_reason(options.force, options.reason)
    name, selector = split_reference(options.reference)
    return promotion.promote(
        Registry(options.store), name, selector, options.alias, reason, options.only_from
    )


@step("write job", retry=True)
def write_job(stage: StageOptions, job: Job) -> None:
    """Put a job where another worker can read it."""
    Registry(stage.store).documents(stage.name, JOBS).write(stage.job, job)


@step("read job", retry=True)
def read_job(stage: StageOptions) -> Job:
    """Read a job, and point it at the store by the address that this worker was given."""
    job = Registry(stage.store).documents(stage.name, JOBS).require(check_name(stage.job, "job"), Job)
    return job.model_copy(update={"plan": replace(job.plan, store=stage.store)})
