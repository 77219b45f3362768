"""Turns a release's evaluations into a result for each candidate, and ranks them."""

from dataclasses import dataclass, field
from datetime import UTC, datetime

from nibbleflow.checkpoint.manifest import Manifest
from nibbleflow.checkpoint.verify import verify
from nibbleflow.errors import CheckpointError, UnsupportedError
from nibbleflow.evaluate.comparison import EvaluationPair
from nibbleflow.evaluate.evaluation import Evaluation
from nibbleflow.evaluate.gate import ReserveEvidence, judge
from nibbleflow.evaluate.lm_eval_logs import with_logged_suites
from nibbleflow.evaluate.reserve import Reserve
from nibbleflow.evaluate.results import SOURCE, CandidateSummary, ReloadRecord, Repair, Result, best_first
from nibbleflow.lifecycle.engine_slot import ColdStart
from nibbleflow.lifecycle.model_under_test import ModelUnderTest
from nibbleflow.lifecycle.next_release import with_next_command
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.lifecycle.records import Job, Source
from nibbleflow.options.commands import command_line
from nibbleflow.quantize.report import QuantizationReport
from nibbleflow.registry.registry import Registry

WORST_TENSORS = 3


@dataclass
class Production:
    """What became of the version that the alias names. It is empty at a first release."""

    model: ModelUnderTest | None = None  # set unless it is damaged
    evaluation: Evaluation | None = None  # set if there are labels to compare it by
    problem: str | None = None  # why no engine can serve it

    @property
    def cold_start(self) -> ColdStart:
        """Say why a candidate finds no running engine to be reloaded into."""
        if self.problem:
            return ColdStart(f"production cannot be served. {self.problem}")
        return ColdStart("this is a first release, so no earlier version was being served")

    @property
    def warnings(self) -> tuple[str, ...]:
        """List what the verdict must say about production."""
        if self.problem and not self.evaluation:
            return (f"Production was not compared, because it cannot be served. {self.problem}",)
        if self.model and not self.evaluation:
            return (
                "Production was not compared, because without labels neither model can be called better.",
            )
        return ()


@dataclass(frozen=True)
class References:
    """The models against which each candidate is judged."""

    source: Source
    source_evaluation: Evaluation
    production: Production
    reserve: Reserve | None = None
    is_gsm8k: bool = False  # whether its train split could be the reserve

    def model_named(self, name: str) -> ModelUnderTest:
        """Return a reference by the verdict's name for it."""
        if name == SOURCE:
            return ModelUnderTest.from_source(self.source)
        assert self.production.model is not None
        return self.production.model


@dataclass(frozen=True)
class EvaluatedCandidate:
    """A candidate, its answers, and how it came to be served."""

    manifest: Manifest
    evaluation: Evaluation
    reload: ReloadRecord
    repair: Repair | None = None
    # For each look after the first, by the verdict's name for the reference.
    reserve_pairs: dict[str, list[EvaluationPair]] = field(default_factory=dict)

    @property
    def recipe(self) -> str:
        """Return the name of the recipe that made it."""
        return self.manifest.provenance.recipe or ""


def find_damage(registry: Registry, name: str, version: str) -> str | None:
    """Say what is wrong with a version itself, which tells its failure from that of this machine."""
    try:
        manifest = registry.read_manifest(name, version)  # a later format is no damage, so that raises
    except CheckpointError as damage:
        return " ".join(str(damage).split())
    if manifest is None:
        return f"{registry.location(name, version)} has no manifest."
    try:
        verify(registry.checkout(name, manifest))
    except (CheckpointError, UnsupportedError) as damage:
        return " ".join(str(damage).split())
    return None


def judge_candidate(
    job: Job, references: References, candidate: EvaluatedCandidate, report: QuantizationReport
) -> Result:
    """Put one candidate to the gate, and record all that its report shows."""
    options = job.plan
    source = references.source
    production = references.production
    pair = with_logged_suites(EvaluationPair(references.source_evaluation, candidate.evaluation), options)
    evaluations = {SOURCE: pair.reference}
    if production.evaluation:
        evaluations["production"] = production.evaluation
    with_fidelity = options.fidelity_texts != 0
    files = candidate.manifest.files
    provenance = candidate.manifest.provenance
    warnings = (
        *production.warnings,
        *(f"In the source: {warning}" for warning in source.warnings),
        *(provenance.export.warnings if provenance.export else ()),
    )
    reserve = references.reserve
    evidence = ReserveEvidence(reserve.name, reserve.looks, candidate.reserve_pairs) if reserve else None
    parameters = options.to_values() | {"model": job.upstream} | job.upstream_options
    result = Result(
        format_version=2 if pair.candidate.format_version == 1 else 3,
        time=datetime.now(UTC),
        name=options.name,
        version=candidate.manifest.version,
        alias=options.alias,
        model=source.model,
        commit=source.commit,
        recipe=candidate.recipe,
        source_bytes=source.size,
        candidate_bytes=sum(file.size for name, file in files.items() if name.endswith(".safetensors")),
        reload=candidate.reload.model_copy(update={"production": job.production}),
        verdict=judge(
            pair.candidate, evaluations, options, with_fidelity, warnings, evidence, options.suite_margins
        ),
        source=pair.reference,
        production=production.evaluation,
        candidate=pair.candidate,
        layer_errors=report.by_layer(),
        worst_tensors=report.worst(WORST_TENSORS),
        source_version=source.version,
        parameters=parameters,
        command=command_line(["release"], ReleaseOptions, parameters | _pinned(source)),
        stored_files=job.stored_files,
        lineage=source.lineage,
        export=provenance.export,
        fp8_share=report.fp8_share,
        repair=candidate.repair,
    )
    return with_next_command(result, references.is_gsm8k)


def _pinned(source: Source) -> dict[str, str]:
    """Return the options that name this very source, even after its repository or its trainer moves on."""
    lineage = source.lineage
    if lineage and lineage.checkpoint and source.model.endswith(f"/{lineage.checkpoint}"):
        return {"model": source.model}
    if source.commit and not lineage:  # an adapter's commit would say nothing of its base
        return {"revision": source.commit}
    return {}


def rank(results: list[Result]) -> list[Result]:
    """Put the best result first, and give each a summary of them all."""
    summaries = [
        CandidateSummary(
            recipe=result.recipe,
            version=result.version,
            outcome=result.verdict.outcome,
            accuracy=result.candidate.accuracy,
            kl=result.verdict.kl,
        )
        for result in results
    ]
    ranking = best_first(summaries)
    by_recipe = {result.recipe: result for result in results}
    return [by_recipe[summary.recipe].model_copy(update={"rivals": ranking}) for summary in ranking]
