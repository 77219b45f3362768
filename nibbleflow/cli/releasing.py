"""The release command."""

import logging
import os
import signal
from typing import TYPE_CHECKING

import typer

from nibbleflow.cli.options import Json, Token, use_token
from nibbleflow.cli.output import show
from nibbleflow.lifecycle.options import ReleaseOptions

if TYPE_CHECKING:
    from nibbleflow.evaluate.results import Release

log = logging.getLogger(__name__)


def release(options: ReleaseOptions, token: Token = None, as_json: Json = False) -> None:
    """Quantize, evaluate and store a model, and promote it if it passes."""
    use_token(token)
    outcome = run_release(options)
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
