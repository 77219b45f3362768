"""What is chosen for the front process."""

from dataclasses import dataclass

from nibbleflow.errors import UsageError
from nibbleflow.options.base import Options, option


@dataclass(frozen=True, kw_only=True)
class ServerOptions(Options):
    """The HTTP server's options."""

    host: str = option("127.0.0.1", "Listen on this address.")
    port: int = option(30000, "Listen on this port. 0 takes any free one.", ge=0, le=65535)
    served_model_name: str | None = option(
        None, "Give the model this name in /v1/models.", default_text="the model's path"
    )
    weight_version: str | None = option(
        None, "Name the weights with this text in every reply.", default_text="their hash"
    )
    api_key: str | None = option(
        None,
        "Require this key on every route except health and metrics.",
        secret=True,
        envvar="NIBBLEFLOW_SERVER_API_KEY",
    )
    admin_api_key: str | None = option(
        None,
        "Require this key on the routes that reload or pause the engine. "
        "Without it, they work only if --host is a loopback address.",
        secret=True,
        envvar="NIBBLEFLOW_ADMIN_API_KEY",
    )
    max_queued_requests: int = option(
        65_536, "Let this many requests wait when the batch is full. Further ones get a 503.", ge=0
    )
    max_body_bytes: int = option(
        128 << 20,
        "Accept request bodies of up to this many bytes. A larger one gets a 413.",
        ge=1,
        le=1 << 40,
    )
    health_timeout: float | None = option(
        None,
        "Make /health fail once the engine has had work but been silent for this many seconds.",
        default_text="20, or 300 on a CPU",
        ge=0,
    )
    shutdown_timeout: float = option(
        8.0, "After SIGTERM, give running requests this many seconds to finish. The rest get a 503.", ge=0
    )
    weight_update_timeout: float = option(
        120.0, "Give up a trainer's update if nothing comes from it for this many seconds.", gt=0, le=1e6
    )
    base_gpu_id: int = option(0, "Use the visible GPUs from this one on.", ge=0)
    random_seed: int | None = option(
        None, "Use this seed to sample for the requests that have no seed of their own.", ge=0, le=2**63 - 1
    )
    return_original_logprob: bool = option(
        False,
        "Report log-probabilities as they are before the temperature is applied.",
        envvar="SGLANG_RETURN_ORIGINAL_LOGPROB",
    )
    incremental_streaming_output: bool = option(
        False, "Send only the new output in each event that /generate streams, not all so far."
    )
    inherited_socket: int | None = option(
        None, "A listening socket from a parent process, which the server then must not outlive.", hidden=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if "" in (self.api_key, self.admin_api_key):  # as from a variable that is not set
            raise UsageError("An API key is empty. Leave its flag out to serve without one.")
