"""Evaluates the source, production and every candidate, and judges each candidate."""

from datetime import UTC, datetime

from nibbleflow.checkpoint.manifest import Manifest
from nibbleflow.checkpoint.verify import verify
from nibbleflow.errors import CheckpointError, NibbleflowError, UnreachableError, UnsupportedError
from nibbleflow.evaluate.evaluation import Evaluation
from nibbleflow.evaluate.gate import judge
from nibbleflow.evaluate.results import CandidateSummary, ReloadRecord, Result, best_first
from nibbleflow.evaluate.task import EvalTask
from nibbleflow.quantize.report import REPORT, QuantizationReport
from nibbleflow.tasks import evaluation
from nibbleflow.tasks.engines import Engine
from nibbleflow.tasks.evaluation import Subject
from nibbleflow.tasks.plan import Candidates, Plan

WORST_TENSORS = 3


def assess(plan: Plan, task: EvalTask, candidates: Candidates, production: str | None) -> list[Result]:
    """A result for each candidate, the one put forward first. `production` is a version."""
    with Engine(plan) as engine:
        bench = Bench(plan, task, engine)
        references = {"the source": bench.evaluate(Subject.source(plan, candidates.source))[0]}
        engine.stop()
        if production and (found := bench.evaluate_production(production)):
            references["production"] = found
        trials = [bench.evaluate(Subject.stored(plan, manifest)) for manifest in candidates.manifests]
    results = []
    for manifest, (candidate, handover) in zip(candidates.manifests, trials, strict=True):
        report = _quantization_report(plan, manifest)
        result = Result(
            time=datetime.now(UTC),
            name=plan.name,
            version=manifest.version,
            alias=plan.alias,
            model=candidates.source.model,
            commit=candidates.source.commit,
            recipe=manifest.provenance.recipe or "",
            source_bytes=candidates.source.size,
            candidate_bytes=sum(
                f.size for name, f in manifest.files.items() if name.endswith(".safetensors")
            ),
            reload=handover.model_copy(update={"production": production}),
            verdict=judge(candidate, references, plan, bool(task.texts), bench.warnings),
            source=references["the source"],
            production=references.get("production"),
            candidate=candidate,
            layer_errors=report.by_layer(),
            worst_tensors={entry.module: entry.output_error for entry in report.worst(WORST_TENSORS)},
            source_version=candidates.source.version,
            parameters=plan.model_dump(mode="json"),
        )
        results.append(result)
    return _ranked(results)


class Bench:
    def __init__(self, plan: Plan, task: EvalTask, engine: Engine) -> None:
        self._plan, self._exam, self._engine = plan, task, engine
        self._production: Subject | None = None
        self._why_cold = "a first release starts on the candidate"
        self.warnings: tuple[str, ...] = ()

    def evaluate(self, subject: Subject) -> tuple[Evaluation, ReloadRecord]:
        key = evaluation.evaluation_key(self._plan, self._exam, subject)
        if found := evaluation.recall(self._plan, key):
            return found, ReloadRecord(cold_start_reason="this very checkpoint was evaluated before")
        if self._production and not self._engine.folder:  # candidates are taken in as a live server would
            self._start_on(self._production)
        handover = self._engine.serve(subject.fetch(), self._why_cold)
        found = evaluation.evaluate(self._engine.url, self._exam, subject.label, subject.weight_version)
        evaluation.remember(self._plan, key, found)
        return found, handover

    def evaluate_production(self, version: str) -> Evaluation | None:
        """None if it is damaged, which must not block its own replacement."""
        try:
            subject = Subject.stored(self._plan, evaluation.resolve(self._plan, version))
            found, _ = self.evaluate(subject)
        except NibbleflowError as error:
            if not (damage := _damage(self._plan, version, error)):
                raise
            self._why_cold = f"production cannot be served. {damage}"
            self.warnings = (f"Production was not compared, because it cannot be served. {damage}",)
            return None
        self._production = subject
        return found

    def _start_on(self, production: Subject) -> None:
        try:
            self._engine.serve(production.fetch())
        except NibbleflowError as error:
            self._production, self._why_cold = None, f"production cannot be served. {error}"


def _damage(plan: Plan, version: str, error: NibbleflowError) -> str | None:
    """What is wrong with a version itself, if that and not this machine is why it failed."""
    if isinstance(error, UnreachableError):
        return None
    try:
        verify(plan.registry.checkout(plan.name, plan.registry.resolve(plan.name, version)))
    except (CheckpointError, UnsupportedError) as damage:
        return " ".join(str(damage).split())
    return None


def _quantization_report(plan: Plan, manifest: Manifest) -> QuantizationReport:
    content = evaluation.read_file(plan, manifest, REPORT)
    return QuantizationReport.model_validate_json(content) if content else QuantizationReport()


def _ranked(results: list[Result]) -> list[Result]:
    by_recipe = {result.recipe: result for result in results}
    rivals = best_first(
        [
            CandidateSummary(
                recipe=r.recipe,
                version=r.version,
                outcome=r.verdict.outcome,
                accuracy=r.candidate.accuracy,
                kl=r.verdict.kl,
            )
            for r in results
        ]
    )
    return [by_recipe[rival.recipe].model_copy(update={"rivals": rivals}) for rival in rivals]
