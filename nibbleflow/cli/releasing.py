"""release."""

import logging
import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nibbleflow import settings
from nibbleflow.cli import options
from nibbleflow.cli.output import show

if TYPE_CHECKING:
    from nibbleflow.evaluate.results import Release

log = logging.getLogger(__name__)


def release(
    model: options.Model,
    name: options.Name,
    recipe: options.Recipe = settings.DEFAULT_RECIPE,
    calibration: options.Calibration = None,
    calibration_tokens: options.CalibrationTokens = None,
    exclude: options.Exclude = None,
    weight_only: options.WeightOnly = False,
    dataset: options.Dataset = settings.DEFAULT_DATASET,
    shots: options.Shots = None,
    num_shots: options.NumShots = settings.DEFAULT_NUM_SHOTS,
    num_questions: options.NumQuestions = None,
    max_new_tokens: options.MaxNewTokens = settings.DEFAULT_MAX_NEW_TOKENS,
    margin: Annotated[
        float, typer.Option(min=0, max=100, help="Points of accuracy that the candidate may lose.")
    ] = settings.DEFAULT_MARGIN,
    alias: options.Alias = settings.PRODUCTION,
    device: options.Device = options.DeviceName.auto,
    revision: options.Revision = None,
    cache_dir: options.CacheDir = None,
    offline: options.Offline = False,
    token: options.Token = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Quantize, evaluate and store a model, and promote it if it passes."""
    from nibbleflow.quantize.recipes import Recipe
    from nibbleflow.registry.names import check_alias, check_name

    check_name(name)  # the flow checks these too, but only after Prefect has started
    check_alias(alias)
    Recipe(recipe, tuple(exclude or ()), weight_only)
    options.use_token(token)
    outcome = run_release(
        model=model,
        name=name,
        revision=revision,
        cache_dir=str(cache_dir) if cache_dir else None,
        offline=offline,
        recipe=recipe,
        calibration=calibration,
        calibration_tokens=calibration_tokens,
        exclude=exclude,
        weight_only=weight_only,
        dataset=dataset,
        shots=shots,
        num_shots=num_shots,
        num_questions=num_questions,
        max_new_tokens=max_new_tokens,
        margin=margin,
        alias=alias,
        store=store,
        device=device.value,
    )
    show(as_json, outcome.brief(), outcome.summary())
    raise typer.Exit(0 if outcome.promoted else 1)


def run_release(**parameters: Any) -> "Release":
    """Runs the flow here, on PREFECT_API_URL's server if there is one, else on a temporary one."""
    os.environ.setdefault(
        "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL"
    )  # or failures print tracebacks
    log.info("Starting Prefect")

    from nibbleflow.evaluate.results import RejectedError
    from nibbleflow.flows import release as flows
    from nibbleflow.flows.server import require_server

    require_server()
    try:
        return flows.release(**parameters)
    except RejectedError as error:
        return error.release
