"""The serve command."""

from contextlib import closing
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from nibbleflow.cli.options import Token, use_token
from nibbleflow.cli.sglang_flags import accept_or_refuse, accepted_flags
from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.server.options import ServerOptions
from nibbleflow.errors import UsageError
from nibbleflow.formats.quantization import QUANTIZATIONS
from nibbleflow.options.common import MODEL_HELP


class ServeCommand(TyperCommand):
    """A command that hands on unknown flags. Its help is plain, since panels would cut the long names."""

    allow_extra_args = True
    ignore_unknown_options = True

    def format_help(self, ctx: Any, formatter: Any) -> None:
        """Write the usual help, and then the flags that are accepted for SGLang's sake."""
        self.rich_markup_mode = None
        super().format_help(ctx, formatter)
        with formatter.section("SGLang's flags that are accepted and change nothing"):
            for flag in accepted_flags():
                formatter.write_text(flag)


def serve(
    context: typer.Context,
    model_path: Annotated[str, typer.Option("--model-path", "--model", help=MODEL_HELP, show_default=False)],
    server: ServerOptions,
    engine: EngineOptions,
    quantization: Annotated[
        str | None, typer.Option(help="The format to expect. It is checked against the checkpoint's own.")
    ] = None,
    token: Token = None,
) -> None:
    """Run the engine behind SGLang's HTTP routes."""
    from nibbleflow.engine.server.worker_process import WorkerProcess

    accept_or_refuse(context.args)
    if quantization and quantization not in QUANTIZATIONS:
        raise UsageError(
            f"--quantization {quantization} is not supported. Use one of {', '.join(QUANTIZATIONS)}."
        )
    use_token(token)
    # The worker starts first, so that it imports torch while this process imports the rest.
    with closing(WorkerProcess()) as worker:
        from nibbleflow.engine.server.serve import serve

        serve(worker, model_path, engine, server, quantization)
