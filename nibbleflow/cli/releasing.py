"""The release command."""

import logging
import os
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nibbleflow.cli.options import Json, Token, as_flag_defaults, use_token
from nibbleflow.cli.output import show
from nibbleflow.cli.release_files import ReleaseFiles
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.lifecycle.paths import list_data_files
from nibbleflow.lifecycle.settings_file import read_settings

if TYPE_CHECKING:
    from nibbleflow.evaluate.results import Release

log = logging.getLogger(__name__)


def _use_settings(context: typer.Context, path: Path | None) -> Path | None:
    """Make the file's values the flags' defaults, so that a flag that is given wins."""
    if path is not None:
        context.default_map = as_flag_defaults(ReleaseOptions, read_settings(path))
    return path


Config = Annotated[
    Path | None,
    typer.Option(
        help="Read settings from this TOML file. Its keys are these flags' names with underscores, "
        "and its paths are relative to the file. A flag wins over the file.",
        is_eager=True,
        callback=_use_settings,
    ),
]
DryRun = Annotated[
    bool,
    typer.Option(
        "--dry-run",
        help="Make the first checks, and say what would be fetched, reused and run, and how much disk "
        "space and memory that needs. No model is downloaded, and nothing is stored.",
    ),
]
Report = Annotated[Path | None, typer.Option(help="Copy the HTML report to this file, whatever the verdict.")]
Summary = Annotated[
    Path | None,
    typer.Option(help="Write a Markdown summary for a pull request to this file, whatever the verdict."),
]


def release(
    options: ReleaseOptions,
    config: Config = None,
    dry_run: DryRun = False,
    report: Report = None,
    summary: Summary = None,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Quantize, evaluate and store a model, and promote it if it passes.

    The exit status is 0 if the candidate passed the gate, 1 if it did not or the run failed, and 2 for
    wrong usage.
    """
    use_token(token)
    files = ReleaseFiles(report, summary)
    files.require_writable([Path(path) for path in (config, *list_data_files(options.to_values())) if path])
    if dry_run:
        from nibbleflow.lifecycle.dry_run.planner import plan_release

        plan = plan_release(options)
        show(as_json, plan.model_dump(mode="json"), plan.rows())
        return
    outcome = run_release(options)
    files.write(outcome)
    show(as_json, outcome.brief(), outcome.summary())
    raise typer.Exit(0 if outcome.result.verdict.outcome == "pass" else 1)


def run_release(options: ReleaseOptions) -> "Release":
    """Run the release flow in this process, and return its outcome whatever the verdict."""
    start_prefect()

    from nibbleflow.evaluate.results import RejectedError
    from nibbleflow.flows import release as flows

    try:
        return flows.release(**options.to_values())
    except RejectedError as error:
        return error.release


def start_prefect() -> None:
    """Connect to the server at PREFECT_API_URL if that is set, or else start a temporary one."""
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")  # no tracebacks
    log.info("Starting Prefect")

    from nibbleflow.flows.server import require_server, temporary_server

    def stop_server_first(number: int, _: object) -> None:
        temporary_server.stop()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    # During a run Prefect takes the signal, records the run's end, and then passes it on to this handler.
    signal.signal(signal.SIGTERM, stop_server_first)
    require_server()
