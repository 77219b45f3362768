"""`--fp8-share auto`: climbs from plain NVFP4 until KL on held-out text predicts a pass."""

import logging
from dataclasses import replace

from nibbleflow.evaluate.results import Repair
from nibbleflow.evaluate.task import held_out_task
from nibbleflow.flows.references import evaluate_reference
from nibbleflow.lifecycle.builds import Build
from nibbleflow.lifecycle.engine_slot import EngineSlot
from nibbleflow.lifecycle.model_under_test import ModelUnderTest
from nibbleflow.lifecycle.options import FP8_SHARES, ReleaseOptions
from nibbleflow.quantize.measurements import Measurements
from nibbleflow.tasks import engines, evaluation, quantization, repairs

log = logging.getLogger(__name__)
# On real models, a KL of 0.05 has cost about 3 points of GSM8K. A pass needs a drop of about half the margin.
POINTS_PER_KL = 100


def climb(options: ReleaseOptions, build: Build) -> tuple[Build, Repair]:
    """Return the build with the smallest share that predicts a pass, or else with the largest, and the steps.

    None of the gate's questions or texts has a say, so the gate's bounds hold for the one that is chosen.
    """
    measuring = options.on_own_engine(options.emulate_w4a4)
    task = held_out_task()
    repair = Repair(steps=[], kl_limit=min(options.max_kl, options.margin / POINTS_PER_KL))
    with EngineSlot(measuring) as engine:
        model = ModelUnderTest.from_source(build.source, "source on held-out text")
        source = evaluate_reference(measuring, engine, task, model)
    measured = Measurements()
    for share in FP8_SHARES:
        if repair.steps:
            repairs.discard(build)
        build = replace(build, recipe=replace(build.recipe, fp8_share=share))
        step = repairs.find_step(measuring, build)
        if step is None:
            manifest = quantization.find_candidate(options, build) or quantization.quantize(
                options, build, measured
            )
            model = ModelUnderTest.from_store(options.name, manifest, f"FP8 share {share:g} on held-out text")
            folder = build.folder if build.folder.exists() else engines.pull(options, model)
            with EngineSlot(measuring) as engine:
                answers = evaluation.evaluate(engines.launch(engine, model.role, folder), task, model)
            step = repairs.record_step(measuring, build, folder, source, answers)
        repair.steps.append(step)
        log.info("At %.2f bits a weight, KL on held-out text is %.3f", step.bits_per_weight, step.kl.value)
        if repair.predicts_pass:
            break
    return build, repair
