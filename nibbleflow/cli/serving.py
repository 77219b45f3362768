"""The serve command."""

import os
from contextlib import closing
from dataclasses import replace
from typing import Annotated, Any

import typer

from nibbleflow.cli.help import PlainCommand
from nibbleflow.cli.options import Token, use_token
from nibbleflow.cli.sglang_flags import accept_or_refuse, accepted_flags
from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.server.options import ServerOptions
from nibbleflow.errors import UsageError
from nibbleflow.formats.quantization import NVFP4_ONLINE, QUANTIZATIONS, check_exclusions
from nibbleflow.options.common import MODEL_HELP


class ServeCommand(PlainCommand):
    """A command that hands on unknown flags, which may be SGLang's."""

    allow_extra_args = True
    ignore_unknown_options = True

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Write the usual options, and then the flags that are accepted for SGLang's sake."""
        super().format_options(ctx, formatter)
        with formatter.section("SGLang's flags that are accepted and change nothing"):
            for flag in accepted_flags():
                formatter.write_text(flag)


def serve(
    context: typer.Context,
    model_path: Annotated[
        str,
        typer.Option("--model-path", "--model", help=f"The model to serve. {MODEL_HELP}", show_default=False),
    ],
    server: ServerOptions,
    engine: EngineOptions,
    quantization: Annotated[
        str | None,
        typer.Option(
            help=f"With {NVFP4_ONLINE}, take 16-bit weights at the start and in every update, and serve them "
            "in NVFP4. Any other value, such as modelopt_fp4, only checks the checkpoint's format."
        ),
    ] = None,
    token: Token = None,
) -> None:
    """Serve a model over HTTP, with SGLang's routes and OpenAI's.

    The server runs until it is interrupted, and can load new weights while it runs.
    """
    from nibbleflow.engine.server.worker_process import WorkerProcess

    accept_or_refuse(context.args)
    known = [*QUANTIZATIONS, NVFP4_ONLINE]
    if quantization and quantization not in known:
        raise UsageError(f"--quantization {quantization} is not supported. Use one of {', '.join(known)}.")
    engine = replace(engine, quantizes_online=quantization == NVFP4_ONLINE)
    check_exclusions(engine.exclude or ())
    if engine.exclude and not engine.quantizes_online:
        raise UsageError(f"--exclude needs --quantization {NVFP4_ONLINE}.")
    if engine.enable_weights_cpu_backup and not engine.enable_memory_saver:
        raise UsageError("--enable-weights-cpu-backup needs --enable-memory-saver.")
    if server.base_gpu_id and engine.device != "cpu":
        _hide_gpus_before(server.base_gpu_id, engine.tp_size)
        engine = replace(engine, device="cuda")  # or a card that is not there would mean the CPU
    use_token(token)
    # The worker starts first, so that it imports torch while this process imports the rest.
    with closing(WorkerProcess()) as worker:
        from nibbleflow.engine.server.serve import serve

        serve(worker, model_path, engine, server, quantization)


def _hide_gpus_before(first: int, count: int) -> None:
    """Make `count` of the visible GPUs, from `first` on, the only ones that child processes see."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu_ids = [str(index) for index in range(first + count)] if visible is None else visible.split(",")
    if len(gpu_ids) <= first:
        raise UsageError(f"--base-gpu-id is {first}, but CUDA_VISIBLE_DEVICES is {visible!r}.")
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpu_ids[first : first + count])
