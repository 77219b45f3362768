"""The HTTP client through which trainers and flows reach an engine, ours or SGLang."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import httpx

from nibbleflow.errors import NibbleflowError, RestartNeededError, UnreachableError, UsageError

PauseMode = Literal["abort", "retract", "in_place"]


@dataclass(frozen=True)
class Reloaded:
    weight_version: str
    seconds: float  # as the caller saw it
    phases: dict[str, float]  # as the engine timed them; empty from SGLang


def describe_path(info: Mapping[str, Any]) -> str:
    """One line on how an engine runs its model, from /get_model_info."""
    if not (path := info.get("execution")):
        return "an external server"
    graphs = f", {len(path['cuda_graphs'])} CUDA graphs" if path["cuda_graphs"] else ""
    parts = (f"{part}: {path[part]}" for part in ("weights", "products", "attention"))
    return "; ".join([path["device"] + graphs, *parts])


class EngineClient:
    """Safe to share between threads."""

    def __init__(self, url: str, api_key: str | None = None, timeout: float | None = None) -> None:
        try:
            address = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise UsageError(f"{url!r} is not a URL ({error}).") from None
        self.url = url
        self._http = httpx.Client(
            base_url=address,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx.Timeout(timeout, connect=30),
            limits=httpx.Limits(max_connections=None),
            trust_env=address.host not in ("127.0.0.1", "localhost", "::1"),  # no proxy for this machine
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def is_healthy(self, timeout: float = 5) -> bool:
        try:
            return self._http.get("/health", timeout=timeout).status_code == 200
        except httpx.TransportError:
            return False

    def model_info(self) -> dict[str, Any]:
        return self._json(self._request("GET", "/get_model_info"))

    def generate(
        self, prompts: Sequence[str] | Sequence[Sequence[int]], sampling: Mapping[str, Any], **options: Any
    ) -> list[dict[str, Any]]:
        """One reply for each text or list of token ids. `options` are further fields of /generate."""
        if isinstance(prompts, str) or not prompts:
            raise UsageError("prompts must be a non-empty list of texts or of token lists.")
        field = "text" if isinstance(prompts[0], str) else "input_ids"
        body = {field: prompts, "sampling_params": sampling, **options}
        return self._json(self._request("POST", "/generate", body))

    def flush_cache(self) -> None:
        self._request("POST", "/flush_cache")

    def reload(
        self,
        model_path: str | Path,
        weight_version: str | None = None,
        *,
        abort_requests: bool = False,
        partial: bool = False,
        revision: str | None = None,
    ) -> Reloaded:
        """Raises RestartNeededError if the checkpoint is sound but does not fit the running engine."""
        body = {
            # The engine has a working folder of its own.
            "model_path": str(model_path.absolute()) if isinstance(model_path, Path) else model_path,
            "partial": partial,
            "revision": revision,
            "weight_version": weight_version,
            "abort_all_requests": abort_requests,
        }
        started = time.perf_counter()
        reply = self._json(self._request("POST", "/update_weights_from_disk", body))
        seconds = time.perf_counter() - started
        version = reply.get("weight_version") or self.model_info()["weight_version"]
        return Reloaded(version, seconds, reply.get("seconds", {}))

    def pause(self, mode: PauseMode = "retract") -> None:
        """New requests wait until `resume`. Running ones are aborted, queued again, or frozen in place."""
        self._request("POST", "/pause_generation", {"mode": mode})

    def resume(self) -> None:
        self._request("POST", "/continue_generation", {})

    @contextmanager
    def paused(self, mode: PauseMode = "retract") -> Iterator[None]:
        self.pause(mode)
        try:
            yield
        finally:
            self.resume()

    def abort(self, rid: str | None = None) -> None:
        """The requests sent with this `rid`, or all of them."""
        self._request("POST", "/abort_request", {"abort_all": True} if rid is None else {"rid": rid})

    def checksum(self) -> str:
        """Of the weights in the engine's memory."""
        reply = self._json(self._request("POST", "/weights_checker", {"action": "checksum"}))
        return reply["per_engine_checksum"]

    def _request(self, method: str, route: str, body: Any = None) -> httpx.Response:
        try:
            response = self._http.request(method, route, json=body)
        except httpx.TransportError as error:
            raise UnreachableError(f"The engine at {self.url} did not answer {route} ({error}).") from None
        if response.status_code == 200:
            return response
        try:
            content = response.json()
            message = content.get("message") or content["error"]["message"]
        except (ValueError, KeyError, TypeError, AttributeError):
            content, message = {}, response.text[:300].strip()
        if content.get("restart_needed"):
            raise RestartNeededError(message)
        kind = UnreachableError if response.status_code in (502, 503, 504) else NibbleflowError
        raise kind(f"The engine at {self.url} refused {route} (HTTP {response.status_code}): {message}")

    def _json(self, response: httpx.Response) -> Any:
        try:
            return response.json()
        except ValueError:
            raise NibbleflowError(f"{response.url} did not answer with JSON. Is it an engine?") from None
