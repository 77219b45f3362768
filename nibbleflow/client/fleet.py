"""Moves one running server to other weights, and back."""

import logging
from dataclasses import dataclass
from typing import Self

from nibbleflow.client.connection import redacted_url
from nibbleflow.client.engine_client import EngineClient
from nibbleflow.errors import NibbleflowError, RestartNeededError, UsageError

log = logging.getLogger(__name__)


def check_urls(urls: list[str]) -> list[str]:
    """Without repeats. Keys come from the environment, because a flow's parameters are recorded."""
    if not urls or not all(url.lower().startswith(("http://", "https://")) for url in urls):
        raise UsageError("Give each engine's URL, beginning with http:// or https://.")
    if any("@" in url or "?" in url for url in urls):
        raise UsageError("A URL cannot hold a password or a query. Give the key in NIBBLEFLOW_ADMIN_API_KEY.")
    return list(dict.fromkeys(map(redacted_url, urls)))


@dataclass(frozen=True)
class Replica:
    """A server, and what it served when it was surveyed."""

    client: EngineClient  # for the control routes
    reader: EngineClient  # for the others, which may want another key
    is_ours: bool
    model_path: str
    way_back: str
    weight_version: str | None
    checksum: str | None  # this and the next are known only of ours
    emulate_w4a4: bool | None

    @classmethod
    def survey(cls, client: EngineClient, reader: EngineClient) -> Self:
        info = reader.model_info()
        is_ours = "execution" in info
        # NAME@ALIAS or a hub branch may name other weights by now; the folder that was loaded does not.
        way_back = info["tokenizer_path"] if is_ours else info["model_path"]
        checksum = client.checksum() if is_ours else None
        served = info["model_path"], way_back, info.get("weight_version")
        return cls(client, reader, is_ours, *served, checksum, info.get("emulate_w4a4"))

    def move_to(self, path: str, weight_version: str) -> float:
        """Ours names its weights by their content, which proves them; SGLang only repeats a label."""
        try:
            seconds = self.client.reload(path, None if self.is_ours else weight_version).seconds
        except RestartNeededError as error:
            raise RestartNeededError(f"{self.client.url}: {error}") from None
        if (found := self._serving()) != (path, weight_version):
            raise NibbleflowError(
                f"{self.client.url} serves {found[1]} from {found[0]}, not {weight_version}."
            )
        return seconds

    def move_back(self) -> None:
        """After a failed reload SGLang may hold a mixture under its old name, so it is always reloaded."""
        if self.is_ours and self._serving() == (self.model_path, self.weight_version):
            return
        log.info("Taking %s back to %s", self.client.url, self.way_back)
        if not self.is_ours:
            self.client.reload(self.way_back, self.weight_version)
            return
        # The weights get their old name only once they have proved to be the old weights.
        found = self.client.reload(self.way_back).weight_version
        if self.client.checksum() != self.checksum:
            raise NibbleflowError(
                f"it had partial updates, or {self.way_back} has changed. "
                f"It now serves that folder as version {found}, not {self.weight_version}."
            )
        if self.weight_version and self.weight_version != found:
            self.client.rename(self.weight_version)

    def _serving(self) -> tuple[str, str | None]:
        info = self.reader.model_info()
        return info["model_path"], info.get("weight_version")
