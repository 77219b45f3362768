"""What is chosen for the front process."""

from dataclasses import dataclass, field

MAX_BODY_BYTES = 128 << 20
MAX_QUEUED_REQUESTS = 65_536


@dataclass(frozen=True)
class ServerOptions:
    host: str = "127.0.0.1"
    port: int = 30000
    weight_version: str | None = None
    served_model_name: str | None = None
    api_key: str | None = field(default=None, repr=False)
    admin_api_key: str | None = field(default=None, repr=False)
    max_body_bytes: int = MAX_BODY_BYTES
    max_queued_requests: int = MAX_QUEUED_REQUESTS
    health_timeout: float | None = None
    random_seed: int | None = None
    return_original_logprob: bool = False
    incremental_streaming_output: bool = False
    inherited_socket: int | None = None  # from a parent, which the server then must not outlive
