"""serve."""

from contextlib import closing
from enum import StrEnum
from typing import Annotated

from typer import Option

from nibbleflow.cli import options

TUNING = "Engine"


class StagingName(StrEnum):
    auto = "auto"
    device = "device"
    host = "host"


def _limit(text: str, default: str) -> object:
    return Option(min=1, help=text, show_default=default, rich_help_panel=TUNING)


def serve(
    model_path: Annotated[
        str, Option("--model-path", "--model", help=options.MODEL_HELP, show_default=False)
    ],
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 30000,
    device: options.Device = options.DeviceName.auto,
    weight_version: Annotated[
        str | None, Option(help="A name for the weights.", show_default="their hash")
    ] = None,
    admin_api_key: Annotated[
        str | None,
        Option(envvar="NIBBLEFLOW_ADMIN_API_KEY", help="Guards the control routes; needed off loopback."),
    ] = None,
    context_length: Annotated[int | None, _limit("Most tokens in a request.", "the model's")] = None,
    max_running_requests: Annotated[int | None, _limit("The largest batch.", "2048; 256 on a CPU")] = None,
    max_total_tokens: Annotated[int | None, _limit("The KV cache's size.", "by free memory")] = None,
    chunked_prefill_size: Annotated[
        int | None, _limit("Prompt tokens in a step.", "8192; 1024 on a CPU")
    ] = None,
    cuda_graph_max_bs: Annotated[int | None, _limit("The largest batch with a graph.", "every one")] = None,
    mem_fraction_static: Annotated[
        float, Option(min=0.01, max=1, help="GPU memory for weights, staging and KV.", rich_help_panel=TUNING)
    ] = 0.85,
    staging: Annotated[
        StagingName, Option(help="Where a reload is prepared on a GPU host.", rich_help_panel=TUNING)
    ] = StagingName.auto,
    disable_cuda_graph: Annotated[
        bool, Option("--disable-cuda-graph", help="Launch every kernel from Python.", rich_help_panel=TUNING)
    ] = False,
    disable_radix_cache: Annotated[
        bool, Option("--disable-radix-cache", help="Share no prefixes.", rich_help_panel=TUNING)
    ] = False,
    emulate_w4a4: options.EmulateW4A4 = False,
    revision: options.Revision = None,
    cache_dir: options.CacheDir = None,
    offline: options.Offline = False,
    token: options.Token = None,
    store: options.Store = None,
    inherited_socket: Annotated[int | None, Option(hidden=True)] = None,
) -> None:
    """Run the engine behind SGLang's HTTP routes."""
    from nibbleflow.engine.options import EngineOptions
    from nibbleflow.engine.server.worker_process import WorkerProcess

    engine = EngineOptions(
        device=device.value,
        context_length=context_length,
        max_running_requests=max_running_requests,
        max_total_tokens=max_total_tokens,
        chunked_prefill_size=chunked_prefill_size,
        mem_fraction_static=mem_fraction_static,
        cuda_graph_max_bs=cuda_graph_max_bs,
        disable_cuda_graph=disable_cuda_graph,
        disable_radix_cache=disable_radix_cache,
        staging=staging.value,
        emulate_w4a4=emulate_w4a4,
        store=store,
        cache_dir=str(cache_dir.absolute()) if cache_dir else None,
        offline=offline,
    )
    options.use_token(token)
    with closing(
        WorkerProcess()
    ) as worker:  # first, so that it imports torch while this process imports the rest
        from nibbleflow.engine.server import serve as server

        listening = server.ServerOptions(host, port, weight_version, admin_api_key, inherited_socket)
        server.serve(
            worker, model_path, options.hub_options(revision, cache_dir, offline, token), engine, listening
        )
