"""The steps that keep what `--fp8-share auto` has measured, so that a rerun need not measure it again."""

import shutil
from pathlib import Path

from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate.evaluation import Evaluation
from nibbleflow.evaluate.fidelity import measure_fidelity
from nibbleflow.evaluate.results import RepairStep
from nibbleflow.evaluate.task import held_out_task
from nibbleflow.lifecycle.builds import Build
from nibbleflow.lifecycle.model_under_test import ModelUnderTest
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.quantize.report import bits_per_weight, read_report
from nibbleflow.registry.documents import content_key
from nibbleflow.registry.registry import Registry
from nibbleflow.tasks.step import step

STEPS = "repair-steps"
SUBJECT = "FP8 share {build.recipe.fp8_share:g}"


@step("find KL", f"of {SUBJECT}", retry=True)
def find_step(options: ReleaseOptions, build: Build) -> RepairStep | None:
    """Return what an earlier release measured of an equal build, on the same engine."""
    return (
        Registry(options.store)
        .documents(options.name, STEPS)
        .read_if_intact(_key(options, build), RepairStep)
    )


@step("record KL", f"of {SUBJECT}", retry=True)
def record_step(
    options: ReleaseOptions, build: Build, folder: Path, source: Evaluation, candidate: Evaluation
) -> RepairStep:
    """Store a build's size, and its KL on the held-out text."""
    fidelity = measure_fidelity(source.probe, candidate.probe, options.confidence)
    if not fidelity.kinds:
        raise NibbleflowError(f"--fp8-share auto needs KL, but {fidelity.unmeasured_reason}.")
    (divergence,) = fidelity.kinds.values()
    report = read_report(folder)
    measured = RepairStep(
        fp8_share=build.recipe.fp8_share,
        bits_per_weight=bits_per_weight(report.fp8_share if report else 0),
        size=sum(shard.stat().st_size for shard in folder.glob("*.safetensors")),
        kl=divergence.kl,
    )
    Registry(options.store).documents(options.name, STEPS).write(_key(options, build), measured)
    return measured


@step("discard", SUBJECT)
def discard(build: Build) -> None:
    """Remove a build that is not put forward."""
    with build.lock():
        shutil.rmtree(build.folder, ignore_errors=True)


def _key(options: ReleaseOptions, build: Build) -> str:
    conditions = ModelUnderTest.from_source(build.source).evaluation_key(options, held_out_task())
    return content_key(build.key, conditions, options.emulate_w4a4, options.confidence)
