"""From a 16-bit model to a stored, evaluated and perhaps promoted NVFP4 checkpoint."""

from datetime import UTC, datetime
from pathlib import Path

from prefect import flow

from nibbleflow import settings
from nibbleflow.checkpoint.folder import open_checkpoint
from nibbleflow.checkpoint.hub import HubOptions
from nibbleflow.engine.options import Device
from nibbleflow.evaluate.gate import check_margin, judge
from nibbleflow.evaluate.results import RejectedError, Release, Result
from nibbleflow.quantize.calibration import load_calibration
from nibbleflow.quantize.recipes import Recipe
from nibbleflow.tasks import checkpoints, engines, evaluation, storage


@flow(name="release", flow_run_name="release-{name}", persist_result=False)
def release(
    model: str,
    name: str,
    *,
    revision: str | None = None,
    cache_dir: str | None = None,
    offline: bool = False,
    recipe: str = settings.DEFAULT_RECIPE,
    calibration: str | None = None,
    calibration_tokens: int | None = None,
    exclude: list[str] | None = None,
    weight_only: bool = False,
    dataset: str = settings.DEFAULT_DATASET,
    shots: str | None = None,
    num_shots: int = settings.DEFAULT_NUM_SHOTS,
    num_questions: int | None = None,
    max_new_tokens: int = settings.DEFAULT_MAX_NEW_TOKENS,
    margin: float = settings.DEFAULT_MARGIN,
    alias: str = settings.PRODUCTION,
    store: str | None = None,
    device: Device = "auto",
) -> Release:
    """Quantize a model to NVFP4, evaluate it beside its source, store it, and promote it if it passes.

    Args:
        model: A hub id, a folder, an s3:// prefix, or NAME@ALIAS in the store.
        name: The name to store it under.
        revision: A hub branch, tag or commit.
        cache_dir: The hub cache, if not the standard one.
        offline: Use only what is cached.
        recipe: gptq, search, max, or modelopt:CONFIG.
        calibration: A file or hf://datasets/OWNER/NAME, if not the built-in text.
        calibration_tokens: Use only the first so many.
        exclude: Modules, globs or re:PATTERNs to keep in 16 bits.
        weight_only: Write no activation scales.
        dataset: gsm8k, gsm8k-platinum, word-problems or a file.
        shots: A file of worked examples, if not GSM8K's train split.
        num_shots: Worked examples in each prompt.
        num_questions: Ask only the first so many.
        max_new_tokens: The longest answer.
        margin: Points of accuracy that the candidate may lose.
        alias: The alias to move on a pass.
        store: A folder or s3://BUCKET/PREFIX.
        device: auto, cpu or cuda.
    """
    # Whatever can be refused cheaply is refused before the download.
    wanted = Recipe(recipe, tuple(exclude or ()), weight_only)
    check_margin(margin)
    hub = HubOptions(revision, Path(cache_dir) if cache_dir else None, offline)
    text = load_calibration(calibration, calibration_tokens, hub)
    production = storage.find_production(store, name, alias)
    exam = evaluation.load_exam(dataset, shots, num_shots, num_questions, hub)

    source = checkpoints.snapshot(model, store, hub)
    with settings.work_folder() as work:
        candidate = work / "candidate"
        manifest = checkpoints.quantize(source, candidate, wanted, text, device)
        with engines.engine_on(source.path, device) as client:
            before = evaluation.evaluate(client, exam, max_new_tokens)
        with engines.engine_on_candidate(candidate, production, device) as (client, handover):
            after = evaluation.evaluate(client, exam, max_new_tokens, manifest.weight_version)
        result = Result(
            time=datetime.now(UTC),
            name=name,
            version=manifest.version,
            alias=alias,
            model=source.model,
            commit=source.commit,
            recipe=recipe,
            source_bytes=open_checkpoint(source.path).size,
            candidate_bytes=open_checkpoint(candidate).size,
            reload=handover,
            verdict=judge(before, after, margin),
            source=before,
            candidate=after,
        )
        evidence = storage.store_candidate(store, candidate, manifest, result)
    outcome = storage.promote_if_passed(store, result, evidence, production)
    if not outcome.promoted:
        raise RejectedError(outcome)
    return outcome
