"""The demo command, which runs the whole lifecycle on a small real model."""

import logging
import time
from typing import Annotated, Any

import typer

from nibbleflow import settings
from nibbleflow.cli.options import Json
from nibbleflow.cli.output import show
from nibbleflow.cli.releasing import run_release
from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate.options import GateOptions, QuestionOptions
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.options.common import DeviceOptions, HubOptions

log = logging.getLogger(__name__)
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
NAME = "demo"
MARGIN = 30.0
FIDELITY_TEXTS = 3
SEED_REASON = "the demo needs an older version to reload from"
RECIPE = "search"
CALIBRATION_TOKENS = 1280
GSM8K = {"dataset": "gsm8k", "num_shots": 2, "num_questions": 8, "max_new_tokens": 100}
GENERATED = {"dataset": "word-problems", "num_shots": 5, "num_questions": 20, "max_new_tokens": 40}


def demo(
    compute: DeviceOptions,
    store: Annotated[
        str | None,
        typer.Option(
            help="Keep the demo's versions in this folder or s3://BUCKET/PREFIX.",
            show_default="~/.nibbleflow/demo",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Try the whole lifecycle on a small real model, with no set-up.

    The demo downloads SmolLM2-360M-Instruct (0.7 GB), quantizes it, and judges it on a few questions. It
    takes a few minutes on a CPU.
    """
    started = time.monotonic()
    store = store or str(settings.home() / "demo")
    questions, note = _choose_questions()
    log.info(note)
    commit = _put_older_version_in_production(store)
    options = ReleaseOptions(
        model=MODEL,
        name=NAME,
        revision=commit,
        margin=MARGIN,
        fidelity_texts=FIDELITY_TEXTS,
        store=store,
        device=compute.device,
        recipe=RECIPE,
        calibration_tokens=CALIBRATION_TOKENS,
        **questions,
    )
    outcome = run_release(options)
    policy = (
        f"a {MARGIN:g}-point margin, not the usual {GateOptions.margin:g}: "
        f"one of {outcome.result.source.total} questions is worth {100 / outcome.result.source.total:.1f}"
    )
    seconds = round(time.monotonic() - started)
    rows = [
        *outcome.summary(),
        ("", ""),
        ("Demo data", note),
        ("Demo policy", policy),
        ("Demo reload", "from an older version, made first with coarser scales, to the new one"),
        ("Time", f"{seconds} s"),
        ("Try next", f"nibbleflow serve --model-path {NAME}@{settings.PRODUCTION} --store {store}"),
    ]
    show(as_json, outcome.brief() | {"data": note, "policy": policy, "seconds": seconds}, rows)


def _choose_questions() -> tuple[dict[str, Any], str]:
    """Return the options for GSM8K if the hub serves it, else for generated problems, and a note on which."""
    from nibbleflow.evaluate.datasets import load_problems

    try:
        load_problems(QuestionOptions(num_shots=1), HubOptions())
    except NibbleflowError as error:
        log.info(error)
        return GENERATED, "the hub did not serve GSM8K, so these are easy generated word problems"
    return GSM8K, f"the first {GSM8K['num_questions']} questions of GSM8K's test split"


def _put_older_version_in_production(store: str) -> str | None:
    """Give the reload something to replace, and return the source's commit."""
    from nibbleflow.quantize.recipes.coarse import round_coarsely
    from nibbleflow.registry.locate import locate
    from nibbleflow.registry.promotion import promote
    from nibbleflow.registry.registry import Registry

    registry = Registry(store)
    if any(move.reason != SEED_REASON and move.number == 1 for move in registry.aliases(NAME).history()):
        raise NibbleflowError(
            f"{store} has a model named {NAME} that the demo did not make. Use another store."
        )
    source = locate(MODEL)
    log.info("Making an older version for production to serve")
    with settings.work_folder() as work:
        manifest = round_coarsely(source, work / "older")
        registry.push(work / "older", NAME, manifest)
    promote(registry, NAME, manifest.version, settings.PRODUCTION, force_reason=SEED_REASON)
    return source.commit
