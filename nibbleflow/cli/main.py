"""The `nibbleflow` command: its table of commands, and how failures end."""

import json
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from nibbleflow.cli import checkpoints, demo, evaluating, operating, registry, releasing, serving, sharing
from nibbleflow.cli.help import PlainCommand, PlainGroup
from nibbleflow.cli.options import with_flags
from nibbleflow.errors import NibbleflowError, UsageError
from nibbleflow.settings import log_to_stderr
from nibbleflow.version import __version__

COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.demo,
    "release": releasing.release,
    "fetch": checkpoints.fetch,
    "verify": checkpoints.verify,
    "quantize": checkpoints.quantize,
    "serve": serving.serve,
    "eval": evaluating.evaluate,
    "compare": evaluating.compare,
    "push": registry.push,
    "pull": registry.pull,
    "promote": registry.promote,
    "rollback": registry.rollback,
    "list": registry.list_models,
    "show": sharing.show_version,
    "report": sharing.report,
    "publish": sharing.publish,
    "history": registry.history,
    "gc": registry.collect_garbage,
    "nightly": operating.nightly,
    "rollout": operating.rollout,
    "up": operating.up,
}

app = typer.Typer(
    cls=PlainGroup,
    rich_markup_mode=None,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for name, command in COMMANDS.items():
    app.command(name, cls=serving.ServeCommand if name == "serve" else PlainCommand)(with_flags(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _start(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Take an LLM checkpoint to a proven 4-bit (NVFP4) model in production."""
    log_to_stderr()


def _print_error_document(message: str) -> None:
    if "--json" in sys.argv:
        print(json.dumps({"error": message}))


def main() -> None:
    """Run the command line, and turn an expected failure into a message and an exit status."""
    try:
        app(prog_name="nibbleflow")
    except (NibbleflowError, OSError) as error:
        message = " ".join([str(error), *getattr(error, "__notes__", [])])
        print(f"Error: {message}", file=sys.stderr)
        _print_error_document(message)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except SystemExit as stop:
        # Typer prints what it cannot parse, and exits while handling that error.
        if stop.code and (describe := getattr(stop.__context__, "format_message", None)):
            _print_error_document(describe())
        raise
