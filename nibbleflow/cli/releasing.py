"""release."""

import logging
import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nibbleflow import settings
from nibbleflow.cli import groups, options
from nibbleflow.cli.groups import Values, takes
from nibbleflow.cli.output import show

if TYPE_CHECKING:
    from nibbleflow.evaluate.results import Release

log = logging.getLogger(__name__)


@takes(task=groups.task, gate=groups.gate, place=groups.place)
def release(
    model: options.Model,
    name: options.Name,
    task: Values,
    gate: Values,
    place: Values,
    recipe: Annotated[
        list[str] | None,
        typer.Option(
            help="gptq, search, max, or modelopt:CONFIG. Of several, the best is put forward.",
            show_default=settings.DEFAULT_RECIPE,
            rich_help_panel=options.WEIGHTS,
        ),
    ] = None,
    calibration: options.Calibration = None,
    calibration_tokens: options.CalibrationTokens = None,
    exclude: options.Exclude = None,
    weight_only: options.WeightOnly = False,
    output_format: options.Format = settings.DEFAULT_FORMAT,
    alias: options.Alias = settings.PRODUCTION,
    quantize_on: Annotated[str | None, typer.Option(help="A deployment that quantizes.")] = None,
    evaluate_on: Annotated[str | None, typer.Option(help="A deployment that evaluates.")] = None,
    token: options.Token = None,
    as_json: options.Json = False,
) -> None:
    """Quantize, evaluate and store a model, and promote it if it passes."""
    from nibbleflow.tasks.plan import Plan

    options.use_token(token)
    plan = Plan(  # the flow checks it too, but only after Prefect has started
        model=model,
        name=name,
        recipe=",".join(recipe or [settings.DEFAULT_RECIPE]),
        calibration=calibration,
        calibration_tokens=calibration_tokens,
        exclude=exclude,
        weight_only=weight_only,
        format=output_format,
        alias=alias,
        quantize_on=quantize_on,
        evaluate_on=evaluate_on,
        **task | gate | place,
    )
    outcome = run_release(**plan.model_dump())
    show(as_json, outcome.brief(), outcome.summary())
    raise typer.Exit(0 if outcome.promoted else 1)


def run_release(**parameters: Any) -> "Release":
    start_prefect()

    from nibbleflow.evaluate.results import RejectedError
    from nibbleflow.flows import release as flows

    try:
        return flows.release(**parameters)
    except RejectedError as error:
        return error.release


def start_prefect() -> None:
    """Flows run in this process, on PREFECT_API_URL's server if there is one, else on a temporary one."""
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")  # no tracebacks
    log.info("Starting Prefect")

    from nibbleflow.flows.server import require_server

    require_server()
