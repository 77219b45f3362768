"""What is chosen for the front process."""

from dataclasses import dataclass

from nibbleflow.errors import UsageError
from nibbleflow.options.base import Options, option


@dataclass(frozen=True, kw_only=True)
class ServerOptions(Options):
    """The HTTP server's options."""

    host: str = option("127.0.0.1", "The address to listen on.")
    port: int = option(30000, "The port to listen on. 0 takes any free one.", ge=0, le=65535)
    served_model_name: str | None = option(
        None, "The model's name in /v1/models.", default_text="the model's path"
    )
    weight_version: str | None = option(None, "A name for the weights.", default_text="their hash")
    api_key: str | None = option(
        None, "Guards all routes but health and metrics.", secret=True, envvar="NIBBLEFLOW_SERVER_API_KEY"
    )
    admin_api_key: str | None = option(
        None,
        "Guards the control routes, and is needed off loopback.",
        secret=True,
        envvar="NIBBLEFLOW_ADMIN_API_KEY",
    )
    max_queued_requests: int = option(
        65_536, "Most requests that wait beyond a full batch. More get a 503.", ge=0
    )
    max_body_bytes: int = option(
        128 << 20, "Largest request body. A larger one gets a 413.", ge=1, le=1 << 40
    )
    health_timeout: float | None = option(
        None,
        "Seconds of the worker's silence after which /health fails.",
        default_text="20; 300 on a CPU",
        ge=0,
    )
    shutdown_timeout: float = option(
        8.0, "Seconds that running requests get to finish after SIGTERM. The rest get a 503.", ge=0
    )
    random_seed: int | None = option(None, "Seeds the requests that bring no seed.", ge=0, le=2**63 - 1)
    return_original_logprob: bool = option(
        False, "Take log-probabilities before temperature.", envvar="SGLANG_RETURN_ORIGINAL_LOGPROB"
    )
    incremental_streaming_output: bool = option(False, "Stream only what is new from /generate.")
    inherited_socket: int | None = option(
        None, "A listening socket from a parent process, which the server then must not outlive.", hidden=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if "" in (self.api_key, self.admin_api_key):  # as from a variable that is not set
            raise UsageError("An API key is empty. Leave its flag out to serve without one.")
