"""From a 16-bit model to a stored, evaluated and perhaps promoted NVFP4 checkpoint."""

from prefect import flow

from nibbleflow import settings
from nibbleflow.engine.options import Device
from nibbleflow.errors import UsageError
from nibbleflow.evaluate.protocols import ProtocolName
from nibbleflow.evaluate.results import RejectedError, Release
from nibbleflow.flows import stages
from nibbleflow.tasks import evaluation, handover, storage
from nibbleflow.tasks.plan import Plan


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
    format: str = settings.DEFAULT_FORMAT,
    dataset: str = settings.DEFAULT_DATASET,
    shots: str | None = None,
    num_shots: int | None = None,
    num_questions: int | None = None,
    max_new_tokens: int | None = None,
    protocol: ProtocolName | None = None,
    thinking: bool | None = None,
    temperature: float = 0,
    top_p: float = 1,
    top_k: int | None = None,
    seed: int = 0,
    trials: int = 1,
    fidelity_texts: int | None = None,
    other_text: str | None = None,
    emulate_w4a4: bool = False,
    margin: float = settings.DEFAULT_MARGIN,
    confidence: float = settings.DEFAULT_CONFIDENCE,
    max_kl: float = settings.DEFAULT_MAX_KL,
    max_truncated: float = settings.DEFAULT_MAX_TRUNCATED,
    alias: str = settings.PRODUCTION,
    store: str | None = None,
    device: Device = "auto",
    tp_size: int = 1,
    quantize_on: str | None = None,
    evaluate_on: str | None = None,
) -> Release:
    """Quantize a model to NVFP4, evaluate it beside its source, store it, and promote it if it passes.

    Args:
        model: A hub id, a folder, an s3:// prefix, or NAME@ALIAS in the store.
        name: The name to store it under.
        revision: A hub branch, tag or commit.
        cache_dir: The hub cache, if not the standard one.
        offline: Use only what is cached.
        recipe: gptq, search, max, or modelopt:CONFIG. Of several (with commas), the best is put forward.
        calibration: A file or hf://datasets/OWNER/NAME, if not the built-in text.
        calibration_tokens: Use only the first so many.
        exclude: Modules, globs or re:PATTERNs to keep in 16 bits.
        weight_only: Write no activation scales.
        format: modelopt or compressed-tensors.
        dataset: gsm8k, gsm8k-platinum, word-problems or a file.
        shots: A file of worked examples, if not GSM8K's train split.
        num_shots: Worked examples in each prompt; by default 8.
        num_questions: Ask only the first so many.
        max_new_tokens: The longest answer; by default 512, or 4096 with thinking.
        protocol: completion (the default), chat or sglang.
        thinking: Switch a chat template's thinking on or off.
        temperature: 0 is greedy.
        top_p: For sampling.
        top_k: For sampling.
        seed: For sampling.
        trials: Samples of each question.
        fidelity_texts: Texts of each kind on which KL is measured; by default up to 24. 0 judges without KL.
        other_text: A file of passages to measure KL on, if not the built-in ones.
        emulate_w4a4: Judge with 4-bit activations, as Blackwell serves them.
        margin: Points of accuracy that the candidate may lose.
        confidence: Of the gate's one-sided bounds.
        max_kl: The largest KL divergence from the source, on each kind of text.
        max_truncated: Points by which the share of cut-off answers may rise.
        alias: The alias to move on a pass.
        store: A folder or s3://BUCKET/PREFIX.
        device: auto, cpu or cuda.
        tp_size: GPUs that share the model when it is evaluated.
        quantize_on: A deployment that quantizes, such as quantize/default, if not this worker.
        evaluate_on: A deployment that evaluates, such as evaluate/default, if not this worker.
    """
    plan = Plan(**locals())
    base = storage.find_production(plan)
    task = evaluation.load_task(plan)  # whatever can be refused cheaply is refused before the download
    shared = handover.share_inputs(plan) if quantize_on or evaluate_on else plan
    job = handover.Job(plan=shared, upstream=plan.model, production=base.version if base else None)
    job = handover.run_elsewhere(quantize_on, job) if quantize_on else stages.quantized(job)
    job = handover.run_elsewhere(evaluate_on, job) if evaluate_on else stages.evaluated(job, task)
    if not job.result:
        raise UsageError("Nothing was evaluated. evaluate_on must name a deployment of the evaluate flow.")
    outcome = storage.promote_if_passed(plan, *job.result, base)
    if not outcome.promoted:
        raise RejectedError(outcome)
    return outcome
