"""`EngineClient` for trainers that run on asyncio."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import httpx

from nibbleflow.client import connection
from nibbleflow.client.engine_client import EngineClient, NamedTensors, PauseMode, Pushed, generation_body
from nibbleflow.errors import NibbleflowError

P = ParamSpec("P")
T = TypeVar("T")


def _in_thread(
    method: Callable[Concatenate[EngineClient, P], T],
) -> Callable[Concatenate["AsyncEngineClient", P], Coroutine[Any, Any, T]]:
    """Make a coroutine function that runs a method of `EngineClient` beside the event loop."""

    @wraps(method)
    async def call(self: "AsyncEngineClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.to_thread(method, self._client, *args, **kwargs)

    return call


class AsyncEngineClient:
    """A client with `EngineClient`'s methods as coroutines, for use within one event loop.

    `generate` takes no thread, so thousands can wait at once, and cancelling one aborts its requests.
    The other calls run on a thread. Except for `push`, they go on if they are cancelled.
    """

    def __init__(self, url: str, api_key: str | None = None, timeout: float | None = None) -> None:
        self.url = url
        self._client = EngineClient(url, api_key, timeout)
        self._settings = connection.client_settings(url, api_key)
        self._settings["timeout"] = httpx.Timeout(timeout, connect=connection.CONNECT_SECONDS)
        self._settings["verify"] = httpx.create_ssl_context()  # which is slow to make
        # One client for each connection: a shared pool takes quadratic time in its connections.
        self._idle: list[httpx.AsyncClient] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._client.__exit__()
        while self._idle:
            await self._idle.pop().aclose()

    async def generate(
        self, prompts: Sequence[str] | Sequence[Sequence[int]], sampling: Mapping[str, Any], **options: Any
    ) -> list[dict[str, Any]]:
        """Return a reply for each text or list of token ids. `options` are further fields of /generate."""
        body = generation_body(prompts, sampling, options)
        url = connection.redacted_url(self.url)
        http = self._idle.pop() if self._idle else httpx.AsyncClient(**self._settings)
        try:
            response = await http.post("/generate", json=body, extensions={"trace": _watch_new_connection})
        except httpx.RequestError as error:
            raise connection.unanswered(url, "/generate", error) from None
        finally:
            self._idle.append(http)
        return connection.parse_json(connection.require_ok(response, url, "/generate"), url, "/generate")

    async def push(self, named_tensors: NamedTensors, weight_version: str, **options: Any) -> Pushed:
        """Do as `EngineClient.push` does. Cancelling it gives the update up, unless all has been sent."""
        from nibbleflow.client.push import named_pairs  # imports torch

        is_cancelled = threading.Event()

        def until_cancelled() -> Iterator[Any]:
            for pair in named_pairs(named_tensors):
                if is_cancelled.is_set():
                    raise NibbleflowError("The push was cancelled.")
                yield pair

        # The thread must not go on reading tensors that the trainer has begun to change.
        pushing = asyncio.to_thread(self._client.push, until_cancelled(), weight_version, **options)
        return await _to_its_end(pushing, on_cancel=is_cancelled.set)

    @asynccontextmanager
    async def paused(self, mode: PauseMode = "retract") -> AsyncIterator[None]:
        """Pause for the length of an `async with` block."""
        try:
            await _to_its_end(self.pause(mode))
            yield
        finally:
            await self.resume()

    abort = _in_thread(EngineClient.abort)
    checksum = _in_thread(EngineClient.checksum)
    flush_cache = _in_thread(EngineClient.flush_cache)
    is_healthy = _in_thread(EngineClient.is_healthy)
    model_info = _in_thread(EngineClient.model_info)
    pause = _in_thread(EngineClient.pause)
    release_memory = _in_thread(EngineClient.release_memory)
    reload = _in_thread(EngineClient.reload)
    rename = _in_thread(EngineClient.rename)
    resume = _in_thread(EngineClient.resume)
    resume_memory = _in_thread(EngineClient.resume_memory)


async def _to_its_end(call: Coroutine[Any, Any, T], on_cancel: Callable[[], None] = lambda: None) -> T:
    """Await a call that runs on a thread. If this is cancelled, it still waits for the thread."""
    task = asyncio.create_task(call)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        on_cancel()
        await asyncio.gather(task, return_exceptions=True)
        raise


async def _watch_new_connection(event: str, details: dict[str, Any]) -> None:
    connection.watch_new_connection(event, details)
