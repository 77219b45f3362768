"""JSON over HTTP to an inference server, with its failures as nibbleflow's errors."""

import ipaddress
from collections.abc import Iterator
from typing import Any

import httpx
import orjson

from nibbleflow.engine.keepalive import drop_if_unresponsive
from nibbleflow.errors import NibbleflowError, RestartNeededError, UnreachableError, UsageError

LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")  # the usual names; `is_loopback` knows all
CONNECT_SECONDS = 30
REPLY_SECONDS = 600
OUT_OF_REACH_SECONDS = 300
TRANSIENT_STATUSES = (429, 502, 503, 504)


class RefusedError(NibbleflowError):
    """The server answered with an error."""

    status = 200  # the HTTP status, which stays 200 if it is the content that is wrong


def redacted_url(url: str) -> str:
    """Return the URL without any password or query that it holds."""
    try:
        return str(httpx.URL(url).copy_with(userinfo=b"", query=None)).rstrip("/")
    except httpx.InvalidURL as error:
        raise UsageError(f"The server's address is not a URL ({error}).") from None


def is_loopback(host: str) -> bool:
    """Return whether a URL's host is this machine, which a proxy would take for its own."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower().rstrip(".").rpartition(".")[2] == "localhost"
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def watch_new_connection(event: str, details: dict[str, Any]) -> None:
    """Notice a server whose host vanishes. A transport's socket options would turn off httpx's proxies."""
    if event == "connection.connect_tcp.complete":
        drop_if_unresponsive(details["return_value"].get_extra_info("socket"), OUT_OF_REACH_SECONDS)


class Connection:
    """A pool of HTTP connections to one server. It is safe to share between threads."""

    def __init__(self, url: str, api_key: str | None = None, timeout: float | None = None) -> None:
        self.url = redacted_url(url)
        self._timeout = timeout
        self._http = httpx.Client(**client_settings(url, api_key), limits=httpx.Limits(max_connections=None))

    def close(self) -> None:
        self._http.close()

    def responds_ok(self, route: str, timeout: float) -> bool:
        """Return whether a GET of the route succeeds in time."""
        try:
            return self._http.get(route, timeout=timeout).status_code == 200
        except httpx.TransportError:
            return False

    def json(self, method: str, route: str, body: Any = None, timeout: float | None = REPLY_SECONDS) -> Any:
        """Send a request as `request` does, and parse the response as JSON."""
        return parse_json(self.request(method, route, body, timeout), self.url, route)

    def request(
        self, method: str, route: str, body: Any = None, timeout: float | None = REPLY_SECONDS
    ) -> httpx.Response:
        """Send a request, and return the response if its status is 200. Otherwise raise as `require_ok` does.

        The body is sent as JSON, unless it is an iterator of bytes. `timeout` counts only if the connection
        has none of its own.
        """
        seconds = timeout if self._timeout is None else self._timeout
        is_stream = isinstance(body, Iterator)
        try:
            response = self._http.request(
                method,
                route,
                content=body if is_stream else None,
                json=None if is_stream else body,
                timeout=httpx.Timeout(seconds, connect=CONNECT_SECONDS),
                extensions={"trace": watch_new_connection},
            )
        except httpx.RequestError as error:
            raise unanswered(self.url, route, error) from None
        return require_ok(response, self.url, route)


def client_settings(url: str, api_key: str | None) -> dict[str, Any]:
    """Return the arguments of an httpx client for this server."""
    if api_key and not (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip()):
        raise UsageError("The API key holds a character that cannot be sent in a header.")
    return {
        "base_url": url,
        "headers": {"Authorization": f"Bearer {api_key}"} if api_key else {},
        "trust_env": not is_loopback(httpx.URL(url).host),
    }


def unanswered(url: str, route: str, error: httpx.RequestError) -> UnreachableError:
    """Return the error to raise for a request that got no response."""
    return UnreachableError(f"The engine at {url} did not answer {route} ({error}).")


def parse_json(response: httpx.Response, url: str, route: str) -> Any:
    """Parse a response as JSON."""
    try:
        return orjson.loads(response.content)
    except orjson.JSONDecodeError:
        try:
            return response.json()  # takes the -Infinity and lone surrogates that Python servers write
        except ValueError:
            raise RefusedError(f"{url}{route} did not answer with JSON. Is it an engine?") from None


def require_ok(response: httpx.Response, url: str, route: str) -> httpx.Response:
    """Return a response whose status is 200.

    Raise UnreachableError if a retry may work, RestartNeededError if the engine says that a checkpoint
    needs a restart, and RefusedError otherwise.
    """
    if response.status_code == 200:
        return response
    try:
        content = response.json()
        message = content.get("message") or content["error"]["message"]
    except (ValueError, KeyError, TypeError, AttributeError):
        content = {}
        message = response.text[:300].strip()
    if content.get("restart_needed"):
        raise RestartNeededError(message)
    message = f"The engine at {url} refused {route} (HTTP {response.status_code}): {message}"
    if response.status_code in TRANSIENT_STATUSES:
        raise UnreachableError(message)
    refusal = RefusedError(message)
    refusal.status = response.status_code
    raise refusal
