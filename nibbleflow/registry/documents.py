"""The small records that are kept beside a model's versions."""

import hashlib
import json
import logging
from datetime import UTC, datetime
from typing import TypeVar
from uuid import uuid4

from pydantic import BaseModel, ValidationError

from nibbleflow.errors import NibbleflowError, summarize
from nibbleflow.registry.storage.interface import Storage

log = logging.getLogger(__name__)
M = TypeVar("M", bound=BaseModel)


class DamagedRecordError(NibbleflowError):
    pass


def content_key(*inputs: object) -> str:
    """Names a record by all that decides it."""
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:32]


def fresh_key() -> str:
    """Sorts by time."""
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S%fZ}-{uuid4().hex[:6]}"


class Documents:
    def __init__(self, storage: Storage, root: str) -> None:
        self._storage = storage
        self.root = root

    def url(self, file: str) -> str:
        return self._storage.url(f"{self.root}/{file}")

    def names(self) -> list[str]:
        return sorted(
            name.removesuffix(".json") for name in self._storage.files(self.root) if name.endswith(".json")
        )

    def read(self, name: str, kind: type[M]) -> M | None:
        if (content := self._storage.read(f"{self.root}/{name}.json")) is None:
            return None
        try:
            return kind.model_validate_json(content)
        except ValidationError as error:
            raise DamagedRecordError(
                f"{self.url(name)}.json is damaged, or from a later nibbleflow ({summarize(error)})."
            ) from None

    def require(self, name: str, kind: type[M]) -> M:
        if (found := self.read(name, kind)) is None:
            raise NibbleflowError(f"{self.url(name)}.json is missing from the store.")
        return found

    def recall(self, name: str, kind: type[M]) -> M | None:
        """For records that can be done without."""
        try:
            return self.read(name, kind)
        except DamagedRecordError as error:
            log.warning("%s It is passed over.", error)
            return None

    def write(self, name: str, record: BaseModel | dict[str, object]) -> None:
        content = record.model_dump(mode="json") if isinstance(record, BaseModel) else record
        self._storage.write(f"{self.root}/{name}.json", json.dumps(content, indent=1).encode() + b"\n")

    def write_page(self, name: str, page: str) -> None:
        self._storage.write(f"{self.root}/{name}.html", page.encode())
