"""Moves one running server to other weights, and back."""

import logging
import time
from dataclasses import dataclass
from typing import Self

from nibbleflow.client.connection import redacted_url
from nibbleflow.client.engine_client import EngineClient
from nibbleflow.client.identity import ServerIdentity
from nibbleflow.errors import NibbleflowError, RestartNeededError, UnsupportedError, UsageError

log = logging.getLogger(__name__)
ABANDONED_RELOAD_SECONDS = 20
POLL_SECONDS = 0.1
REMEDIES = {  # for the kinds of server that a rollout does not reload
    "vllm": "Restart it on the folder that `nibbleflow pull` writes.",
    "sglang-router": "Give the URLs of its workers.",
    "unknown": "It reloads only nibbleflow's engines and SGLang.",
}


def check_urls(urls: list[str]) -> list[str]:
    """Validate engines' URLs, and return them without repeats.

    A URL may not hold a key, because a flow's parameters are recorded. Keys come from the environment.
    """
    if not urls or not all(url.lower().startswith(("http://", "https://")) for url in urls):
        raise UsageError("Give each engine's URL, beginning with http:// or https://.")
    if any("@" in url or "?" in url for url in urls):
        raise UsageError("A URL cannot hold a password or a query. Give the key in NIBBLEFLOW_ADMIN_API_KEY.")
    return list(dict.fromkeys(map(redacted_url, urls)))


@dataclass(frozen=True)
class Replica:
    """A server, and what it served when it was surveyed."""

    client: EngineClient  # for the control routes
    info_client: EngineClient  # for the other routes, which may need another key
    server: ServerIdentity
    model_path: str
    rollback_path: str  # the model path that reloads the surveyed weights
    weight_version: str | None
    checksum: str | None  # this and the next are known only of nibbleflow's engine
    emulate_w4a4: bool | None

    @classmethod
    def survey(cls, client: EngineClient, info_client: EngineClient) -> Self:
        """Ask a server what it serves now. Raise UnsupportedError if it is of a kind that is not reloaded."""
        server = info_client.identify()
        if remedy := REMEDIES.get(server.kind):
            raise UnsupportedError(
                f"{client.url} is {server.title}, which a rollout cannot reload. {remedy} "
                "No server was touched."
            )
        info = server.model_info
        is_nibbleflow = server.kind == "nibbleflow"
        # NAME@ALIAS or a hub branch may name other weights by now; the folder that was loaded does not.
        rollback_path = info["tokenizer_path"] if is_nibbleflow else info["model_path"]
        checksum = client.checksum() if is_nibbleflow else None
        return cls(
            client,
            info_client,
            server,
            model_path=info["model_path"],
            rollback_path=rollback_path,
            weight_version=info.get("weight_version"),
            checksum=checksum,
            emulate_w4a4=info.get("emulate_w4a4"),
        )

    @property
    def is_nibbleflow(self) -> bool:
        """Whether it is one of nibbleflow's engines, as opposed to SGLang."""
        return self.server.kind == "nibbleflow"

    def reload_to(self, path: str, weight_version: str) -> float:
        """Reload the server from `path`, check that it reports the version, and return the seconds taken.

        nibbleflow's engine names weights by their content, which proves them. SGLang only repeats a label.
        """
        label = None if self.is_nibbleflow else weight_version
        try:
            seconds = self.client.reload(path, label).seconds
        except RestartNeededError as error:
            raise RestartNeededError(f"{self.client.url}: {error}") from None
        served_path, served_version = self._served_path_and_version()
        if (served_path, served_version) != (path, weight_version):
            raise NibbleflowError(
                f"{self.client.url} serves {served_version} from {served_path}, not {weight_version}."
            )
        return seconds

    def move_back(self) -> None:
        """Restore the weights that the server had when it was surveyed.

        After a failed reload SGLang may hold a mixture under its old name, so it is always reloaded.
        """
        if self.is_nibbleflow:
            self._await_end_of_reload()
            if self._served_path_and_version() == (self.model_path, self.weight_version):
                return
        log.info("Taking %s back to %s", self.client.url, self.rollback_path)
        if not self.is_nibbleflow:
            self.client.reload(self.rollback_path, self.weight_version)
            return
        # The weights get their old name only once they have proved to be the old weights.
        reloaded_version = self.client.reload(self.rollback_path).weight_version
        if self.client.checksum() != self.checksum:
            raise NibbleflowError(
                f"it had partial updates, or {self.rollback_path} has changed. "
                f"It now serves that folder as version {reloaded_version}, not {self.weight_version}."
            )
        if self.weight_version and self.weight_version != reloaded_version:
            self.client.rename(self.weight_version)

    def _await_end_of_reload(self) -> None:
        """Wait for a reload whose caller has left, since it may still commit."""
        deadline = time.monotonic() + ABANDONED_RELOAD_SECONDS
        while (reload := self.info_client.model_info().get("reload")) and reload["phase"] != "cancelled":
            if time.monotonic() > deadline:
                raise NibbleflowError(f"a reload is still under way after {ABANDONED_RELOAD_SECONDS} s.")
            time.sleep(POLL_SECONDS)

    def _served_path_and_version(self) -> tuple[str, str | None]:
        info = self.info_client.model_info()
        return info["model_path"], info.get("weight_version")
