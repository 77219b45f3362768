"""serve and eval."""

from contextlib import ExitStack, closing
from enum import StrEnum
from typing import Annotated

from typer import Argument, Option

from nibbleflow import settings
from nibbleflow.cli import options
from nibbleflow.cli.output import show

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


def evaluate(
    model_or_url: Annotated[str, Argument(help=f"A running engine's URL, or a model. {options.MODEL_HELP}")],
    dataset: options.Dataset = settings.DEFAULT_DATASET,
    shots: options.Shots = None,
    num_shots: options.NumShots = settings.DEFAULT_NUM_SHOTS,
    num_questions: options.NumQuestions = None,
    max_new_tokens: options.MaxNewTokens = settings.DEFAULT_MAX_NEW_TOKENS,
    device: options.Device = options.DeviceName.auto,
    revision: options.Revision = None,
    cache_dir: options.CacheDir = None,
    offline: options.Offline = False,
    token: options.Token = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Score a model, or a running engine, on GSM8K or your own questions."""
    from nibbleflow.engine.client import EngineClient
    from nibbleflow.engine.launch import EngineProcess
    from nibbleflow.evaluate import datasets, run
    from nibbleflow.registry.locate import locate

    hub = options.hub_options(revision, cache_dir, offline, token)
    exam = datasets.load_exam(dataset, shots, num_shots, num_questions, hub)
    with ExitStack() as stack:
        if model_or_url.lower().startswith(("http://", "https://")):
            client = stack.enter_context(EngineClient(model_or_url))
        else:
            folder = locate(model_or_url, store, hub).path
            client = stack.enter_context(EngineProcess(folder, device.value)).wait_until_ready()
        result = run.evaluate(client, exam, max_new_tokens)
    rows = [
        ("Accuracy", f"{result.accuracy:.1%} ({result.correct} of {result.total})"),
        ("Questions", f"{result.dataset}, {result.num_shots} shots"),
        ("Answers", f"{result.invalid} without a number, {result.truncated} cut off"),
        ("Speed", f"{result.output_tokens / result.seconds:,.0f} output tokens/s, {result.seconds:.1f} s"),
        ("Engine", result.engine),
    ]
    show(as_json, result.model_dump(), rows)
