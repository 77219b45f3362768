"""Finds out which kind of server answers at a URL, and what it serves."""

from dataclasses import dataclass
from typing import Any, Literal

from nibbleflow.client.connection import Connection, RefusedError

ServerKind = Literal["nibbleflow", "sglang", "sglang-router", "vllm", "unknown"]
TITLES: dict[ServerKind, str] = {
    "nibbleflow": "nibbleflow",
    "sglang": "SGLang",
    "sglang-router": "SGLang's router",
    "vllm": "vLLM",
    "unknown": "an unknown kind of server",
}
NO_ROUTE_STATUSES = (200, 404, 405, 501)  # 200 is a web page that answers at every path


@dataclass(frozen=True)
class ServerIdentity:
    """What a server says about itself."""

    kind: ServerKind
    version: str | None
    model_info: dict[str, Any]  # empty unless it speaks SGLang's protocol
    models: list[dict[str, Any]]  # as /v1/models lists them
    quantization: str | None = None  # SGLang's --quantization, which is often left to the checkpoint

    @property
    def title(self) -> str:
        """The engine's name, with its version if that is known."""
        return f"{TITLES[self.kind]} {self.version}" if self.version else TITLES[self.kind]

    @property
    def model_names(self) -> list[str]:
        return [model.get("id", "") for model in self.models]

    @property
    def model_path(self) -> str | None:
        return self.model_info.get("model_path") or self._first_model.get("root")

    @property
    def context_length(self) -> int | None:
        return self.model_info.get("context_length") or self._first_model.get("max_model_len")

    @property
    def _first_model(self) -> dict[str, Any]:
        return self.models[0] if self.models else {}


def identify_server(http: Connection) -> ServerIdentity:
    """Ask a server what it is, by routes that only read."""
    model_info = fetch_model_info(http)
    listed = _get_if_allowed(http, "/v1/models").get("data")
    models = [model for model in listed if isinstance(model, dict)] if isinstance(listed, list) else []
    owners = [model.get("owned_by") for model in models]
    if not model_info:
        if "vllm" in owners:
            return ServerIdentity("vllm", _get_if_allowed(http, "/version").get("version"), {}, models)
        return ServerIdentity("unknown", None, {}, models)

    # SGLang's reply holds its keys too, so it is not kept.
    server_info = _get_if_allowed(http, "/server_info") or _get_if_allowed(http, "/get_server_info")
    version = server_info.get("version")
    if "router_manager" in server_info:  # it passes on the model info of one of its workers
        return ServerIdentity("sglang-router", None, model_info, models)
    if "execution" in model_info:
        return ServerIdentity("nibbleflow", version, model_info, models)
    if "sglang" in owners:
        return ServerIdentity("sglang", version, model_info, models, server_info.get("quantization"))
    return ServerIdentity("unknown", None, model_info, models)


def fetch_model_info(http: Connection) -> dict[str, Any]:
    """Fetch SGLang's model info, or return an empty dictionary if the server has none."""
    for route in ("/get_model_info", "/model_info"):
        info = get_optional(http, route)
        if "model_path" in info:
            return info
    return {}


def get_optional(http: Connection, route: str) -> dict[str, Any]:
    """Fetch a JSON object, or return an empty one if the server has no such route."""
    try:
        reply = http.json("GET", route)
    except RefusedError as error:
        if error.status not in NO_ROUTE_STATUSES:
            raise
        return {}
    return reply if isinstance(reply, dict) else {}


def _get_if_allowed(http: Connection, route: str) -> dict[str, Any]:
    """Fetch what a gateway may keep to itself, although it lets questions through."""
    try:
        return get_optional(http, route)
    except RefusedError:
        return {}
