"""The HTTP client through which trainers and flows reach an engine, nibbleflow's or SGLang."""

import logging
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from nibbleflow.client.connection import Connection
from nibbleflow.client.identity import ServerIdentity, identify_server
from nibbleflow.engine.options import MemoryTag
from nibbleflow.errors import NibbleflowError, UsageError

log = logging.getLogger(__name__)
PauseMode = Literal["abort", "retract", "in_place"]
NamedTensors = Iterable[tuple[str, Any]] | Mapping[str, Any]  # of torch's tensors, but without its import
Transport = Literal["auto", "shared", "stream"]
REPLY_MARGIN_SECONDS = 30  # beyond a reload's timeout, which the engine itself enforces


@dataclass(frozen=True)
class Reloaded:
    """The result of a successful reload."""

    weight_version: str
    seconds: float  # as the caller saw it
    phases: dict[str, float]  # as the engine timed them; empty from SGLang
    warnings: tuple[str, ...] = ()
    kept_chat_template: bool = False  # the checkpoint had no sound one, so the engine's own still serves


@dataclass(frozen=True)
class Pushed:
    """The result of a successful push."""

    weight_version: str
    seconds: float  # as the caller saw it
    phases: dict[str, float]  # as the engine timed them
    transport: str  # shared or stream


def generation_body(
    prompts: Sequence[str] | Sequence[Sequence[int]], sampling: Mapping[str, Any], options: Mapping[str, Any]
) -> dict[str, Any]:
    """Build the body of /generate for a list of texts or of token lists."""
    if isinstance(prompts, str) or not prompts:
        raise UsageError("prompts must be a non-empty list of texts or of token lists.")
    field = "text" if isinstance(prompts[0], str) else "input_ids"
    return {field: prompts, "sampling_params": sampling, **options}


class EngineClient:
    """A client of one engine's HTTP routes. It is safe to share between threads.

    Without a `timeout`, `generate`, `reload`, `push` and `checksum` wait for as long as the engine works on
    them, and the other calls for ten minutes.
    """

    def __init__(self, url: str, api_key: str | None = None, timeout: float | None = None) -> None:
        self.url = url
        self._http = Connection(url, api_key, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def is_healthy(self, timeout: float = 5) -> bool:
        """Return whether /health succeeds within `timeout` seconds."""
        return self._http.responds_ok("/health", timeout)

    def model_info(self) -> dict[str, Any]:
        """Return what the engine serves, including `model_path` and `weight_version`."""
        return self._http.json("GET", "/get_model_info")

    def identify(self) -> ServerIdentity:
        """Find out which kind of server this is, and which version."""
        return identify_server(self._http)

    def generate(
        self, prompts: Sequence[str] | Sequence[Sequence[int]], sampling: Mapping[str, Any], **options: Any
    ) -> list[dict[str, Any]]:
        """Return a reply for each text or list of token ids. `options` are further fields of /generate."""
        return self._http.json("POST", "/generate", generation_body(prompts, sampling, options), timeout=None)

    def flush_cache(self) -> None:
        """Empty the prefix cache. The engine refuses while requests are running."""
        self._http.request("POST", "/flush_cache")

    def reload(
        self,
        model_path: str | Path,
        weight_version: str | None = None,
        *,
        abort_requests: bool = False,
        partial: bool = False,
        revision: str | None = None,
        keep_tokenizer: bool = False,
        expected_weight_hash: str | None = None,
        timeout: float | None = None,
        base_model: str | Path | None = None,
    ) -> Reloaded:
        """Replace the engine's weights in place with a checkpoint's.

        The old weights stay if the files do not have `expected_weight_hash`, which `hash_weights` gives,
        or if the reload has not committed within `timeout` seconds. SGLang knows neither.
        With `keep_tokenizer`, the checkpoint's tokenizer and chat template are not read.
        An adapter is merged into `base_model`, or else into the base that it names.
        Raise RestartNeededError if the checkpoint is sound but does not fit the running engine.
        """
        body: dict[str, Any] = {
            "model_path": _for_engine(model_path),
            "partial": partial,
            "keep_tokenizer": keep_tokenizer,
            "revision": revision,
            "weight_version": weight_version,
            "abort_all_requests": abort_requests,
        }
        if base_model is not None:
            body["base_model"] = _for_engine(base_model)
        if expected_weight_hash is not None:
            if "reload" not in self.model_info():  # it would ignore the field
                raise NibbleflowError(f"The engine at {self._http.url} cannot check a weight hash.")
            body["expected_weight_hash"] = expected_weight_hash
        reply_seconds = None
        if timeout is not None:
            body["timeout"] = timeout
            reply_seconds = timeout + REPLY_MARGIN_SECONDS
        started = time.perf_counter()
        reply = self._http.json("POST", "/update_weights_from_disk", body, reply_seconds)
        seconds = time.perf_counter() - started
        version = reply.get("weight_version") or weight_version or self.model_info()["weight_version"]
        warnings = tuple(reply.get("warnings", ()))
        for warning in warnings:
            log.warning("%s: %s", self._http.url, warning)
        return Reloaded(
            version, seconds, reply.get("seconds", {}), warnings, reply.get("kept_chat_template", False)
        )

    def push(
        self,
        named_tensors: NamedTensors,
        weight_version: str,
        *,
        partial: bool = False,
        abort_requests: bool = False,
        transport: Transport = "auto",
    ) -> Pushed:
        """Replace the engine's weights with these tensors, all together or not at all.

        They may come in any order, under a checkpoint's names or those of transformers' model.
        With `partial`, the tensors that are not sent stay as they are. The transport `auto` is shared memory
        if the first tensor is on the engine's GPU, and otherwise a stream.
        Raise NibbleflowError if the update is refused.
        """
        from nibbleflow.client.push import push_tensors  # imports torch

        if not isinstance(weight_version, str | int):
            raise UsageError(f"weight_version must be a text, and not {weight_version!r}.")
        options = {
            "weight_version": str(weight_version),
            "partial": partial,
            "abort_all_requests": abort_requests,
        }
        started = time.perf_counter()
        used, reply = push_tensors(self._http, named_tensors, transport, options)
        return Pushed(reply["weight_version"], time.perf_counter() - started, reply["seconds"], used)

    @staticmethod
    def hash_weights(folder: str | Path, partial: bool = False) -> str:
        """Hash a folder's weights as an engine will. Call it once the save has finished."""
        from nibbleflow.client.weight_hash import hash_weights  # most callers need none of its imports

        return hash_weights(Path(folder), partial)

    def rename(self, weight_version: str) -> None:
        """Change only the weight version that replies carry. Running requests go on."""
        body = {"new_version": weight_version, "abort_all_requests": False}
        self._http.request("POST", "/update_weight_version", body)

    def pause(self, mode: PauseMode = "retract") -> None:
        """Hold new requests until `resume`. Running ones are aborted, queued again, or frozen in place."""
        self._http.request("POST", "/pause_generation", {"mode": mode})

    def resume(self) -> None:
        """Continue generating after `pause`."""
        self._http.request("POST", "/continue_generation", {})

    @contextmanager
    def paused(self, mode: PauseMode = "retract") -> Iterator[None]:
        """Pause for the length of a `with` block."""
        self.pause(mode)
        try:
            yield
        finally:
            self.resume()

    def abort(self, rid: str | None = None) -> None:
        """Abort the requests that were sent with this `rid`, or all requests."""
        body = {"abort_all": True} if rid is None else {"rid": rid}
        self._http.request("POST", "/abort_request", body)

    def checksum(self) -> str:
        """Return a checksum of the weights in the engine's memory."""
        reply = self._http.json("POST", "/weights_checker", {"action": "checksum"}, timeout=None)
        return reply["per_engine_checksum"]

    def release_memory(self, *tags: MemoryTag) -> None:
        """Have an idle engine give back its memory: all of it, or only its "weights" or its "kv_cache"."""
        self._http.request("POST", "/release_memory_occupation", {"tags": tags or None})

    def resume_memory(self, *tags: MemoryTag) -> None:
        """Have the engine take its memory again. Released weights must then be sent anew."""
        self._http.request("POST", "/resume_memory_occupation", {"tags": tags or None})


def _for_engine(model: str | Path) -> str:
    """Make a path absolute, because the engine has a working folder of its own."""
    return str(model.absolute()) if isinstance(model, Path) else model
