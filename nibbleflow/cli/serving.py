"""serve."""

import json
from contextlib import closing
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option
from typer.core import TyperCommand

from nibbleflow.cli import groups, options
from nibbleflow.cli.groups import Values, takes
from nibbleflow.cli.sglang_flags import accept_or_refuse, accepted_flags
from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.server.options import MAX_BODY_BYTES, MAX_QUEUED_REQUESTS, ServerOptions
from nibbleflow.errors import UsageError
from nibbleflow.formats.quantization import QUANTIZATIONS

WHOLE_PROMPTS = 32_768  # for SGLang's chunk size of -1


class StagingName(StrEnum):
    auto = "auto"
    device = "device"
    host = "host"


class CacheTypeName(StrEnum):
    auto = "auto"
    bf16 = "bf16"
    bfloat16 = "bfloat16"
    fp8_e4m3 = "fp8_e4m3"
    fp8_e5m2 = "fp8_e5m2"


class ServeCommand(TyperCommand):
    """Hands on the flags that it does not know. Its help is plain, since panels would cut the long names."""

    allow_extra_args = ignore_unknown_options = True

    def format_help(self, ctx: Any, formatter: Any) -> None:
        self.rich_markup_mode = None
        super().format_help(ctx, formatter)
        with formatter.section("SGLang's flags that are accepted and change nothing"):
            for flag in accepted_flags():
                formatter.write_text(flag)


def _option(text: str, *flags: str, **more: Any) -> Any:
    return Option(*flags, help=text, **more)


def _limit(text: str, default: str, *flags: str) -> Any:
    return _option(text, *flags, min=1, show_default=default)


def _engine_options(
    deterministic: Annotated[
        bool,
        _option("Make a request's output independent of all others.", "--enable-deterministic-inference"),
    ] = False,
    kv_cache_dtype: Annotated[CacheTypeName, _option("auto is bf16; fp32 on a CPU.")] = CacheTypeName.auto,
    model_overrides: Annotated[
        str, _option("Entries that replace config.json's.", "--json-model-override-args")
    ] = "{}",
    context_length: Annotated[int | None, _limit("Most tokens in a request.", "the model's")] = None,
    max_running_requests: Annotated[int | None, _limit("The largest batch.", "2048; 256 on a CPU")] = None,
    max_total_tokens: Annotated[int | None, _limit("The KV cache's size.", "by free memory")] = None,
    chunked_prefill_size: Annotated[
        int | None, _option("Prompt tokens in a step.", min=-1, show_default="8192; 1024 on a CPU")
    ] = None,
    cuda_graph_max_bs: Annotated[
        int | None,
        _limit(
            "The largest batch with a graph.",
            "every one",
            "--cuda-graph-max-bs",
            "--cuda-graph-max-bs-decode",
        ),
    ] = None,
    mem_fraction_static: Annotated[
        float, _option("GPU memory for weights, staging and KV.", min=0.01, max=1)
    ] = 0.85,
    staging: Annotated[StagingName, _option("Where a reload is prepared on a GPU host.")] = StagingName.auto,
    disable_cuda_graph: Annotated[
        bool,
        _option("Launch every kernel from Python.", "--disable-cuda-graph", "--disable-decode-cuda-graph"),
    ] = False,
    disable_radix_cache: Annotated[bool, _option("Share no prefixes.", "--disable-radix-cache")] = False,
) -> None: ...


def _server_options(
    host: Annotated[str, _option("The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _option("0 takes any free port.", min=0, max=65535)] = 30000,
    served_model_name: Annotated[
        str | None, _option("For /v1/models.", show_default="the model's path")
    ] = None,
    weight_version: Annotated[
        str | None, _option("A name for the weights.", show_default="their hash")
    ] = None,
    api_key: Annotated[
        str | None, _option("Guards all routes but health and metrics.", envvar="NIBBLEFLOW_SERVER_API_KEY")
    ] = None,
    admin_api_key: Annotated[
        str | None,
        _option("Guards the control routes; needed off loopback.", envvar="NIBBLEFLOW_ADMIN_API_KEY"),
    ] = None,
    max_queued_requests: Annotated[
        int, _option("Beyond a full batch; more get a 503.", min=0)
    ] = MAX_QUEUED_REQUESTS,
    max_body_bytes: Annotated[int, _option("A larger body gets a 413.", min=1, max=1 << 40)] = MAX_BODY_BYTES,
    health_timeout: Annotated[
        float | None, _option("Seconds of silence that fail /health.", min=0, show_default="20; 300 on a CPU")
    ] = None,
    random_seed: Annotated[int | None, _option("For requests without a seed.", min=0, max=2**63 - 1)] = None,
    return_original_logprob: Annotated[
        bool,
        _option(
            "Take log-probabilities before temperature.",
            "--return-original-logprob",
            envvar="SGLANG_RETURN_ORIGINAL_LOGPROB",
        ),
    ] = False,
    incremental_streaming_output: Annotated[
        bool, _option("Stream only what is new from /generate.", "--incremental-streaming-output")
    ] = False,
    inherited_socket: Annotated[int | None, Option(hidden=True)] = None,
) -> None: ...


@takes(server=_server_options, engine=_engine_options, place=groups.place)
def serve(
    context: Context,
    model_path: Annotated[
        str, Option("--model-path", "--model", help=options.MODEL_HELP, show_default=False)
    ],
    server: Values,
    engine: Values,
    place: Values,
    quantization: Annotated[str | None, Option(help="Checked against the checkpoint's own format.")] = None,
    token: options.Token = None,
) -> None:
    """Run the engine behind SGLang's HTTP routes."""
    from nibbleflow.engine.server.worker_process import WorkerProcess

    accept_or_refuse(context.args)
    if quantization and quantization not in QUANTIZATIONS:
        raise UsageError(
            f"--quantization {quantization} is not supported. Use one of {', '.join(QUANTIZATIONS)}."
        )
    if "" in (server["api_key"], server["admin_api_key"]):  # as from a variable that is not set
        raise UsageError("An API key is empty. Leave its flag out to serve without one.")
    revision, settled = place.pop("revision"), _settled(engine)
    options.use_token(token)
    # The worker starts first, so that it imports torch while this process imports the rest.
    with closing(WorkerProcess()) as worker:
        from nibbleflow.engine.server.serve import serve

        hub = options.hub_options(
            revision, place["cache_dir"] and Path(place["cache_dir"]), place["offline"], token
        )
        serve(
            worker, model_path, hub, EngineOptions(**settled, **place), ServerOptions(**server), quantization
        )


def _settled(engine: Values) -> Values:
    try:
        overrides = json.loads(engine["model_overrides"])
    except ValueError as error:
        raise UsageError(f"--json-model-override-args is not JSON ({error}).") from None
    if not isinstance(overrides, dict):
        raise UsageError("--json-model-override-args must be a JSON object.")
    if (chunk := engine["chunked_prefill_size"]) == 0:
        raise UsageError("--chunked-prefill-size must be positive, or -1.")
    return engine | {
        "model_overrides": overrides,
        "chunked_prefill_size": WHOLE_PROMPTS if chunk == -1 else chunk,
        "kv_cache_dtype": engine["kv_cache_dtype"].replace("bfloat16", "bf16"),
    }
