"""The small records that are kept beside a model's versions."""

import hashlib
import json
import logging
from datetime import UTC, datetime
from typing import TypeVar
from uuid import uuid4

from pydantic import BaseModel, ValidationError

from nibbleflow.errors import NibbleflowError, summarize_validation_error
from nibbleflow.registry.storage.interface import Storage

log = logging.getLogger(__name__)
Record = TypeVar("Record", bound=BaseModel)


class DamagedRecordError(NibbleflowError):
    """Raised when a stored record cannot be parsed, has a later format, or is needed and missing."""


def content_key(*inputs: object) -> str:
    """Hash everything that decides a record into a name for it."""
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:32]


def timestamped_key() -> str:
    """Return a new, unique name for a record. Such names sort by time."""
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S%fZ}-{uuid4().hex[:6]}"


class Documents:
    """The JSON records and HTML pages under one prefix of a store."""

    def __init__(self, storage: Storage, root: str) -> None:
        self._storage = storage
        self.root = root

    def url(self, file: str) -> str:
        """Return the address of a file under this prefix."""
        return self._storage.url(f"{self.root}/{file}")

    def names(self) -> list[str]:
        """List the names of the records, in sorted order."""
        files = self._storage.files(self.root)
        return sorted(file.removesuffix(".json") for file in files if file.endswith(".json"))

    def timeline(self) -> list[str]:
        """List the records that are named by a time, oldest first. Other files were put there by others."""
        names = self.names()
        for name in names:
            if not name[:1].isdigit():
                log.warning("%s.json is not one of nibbleflow's records, and is passed over.", self.url(name))
        return [name for name in names if name[:1].isdigit()]

    def read(self, name: str, record_type: type[Record]) -> Record | None:
        """Return a record, or None if it is missing. Raise DamagedRecordError if it cannot be parsed."""
        url = self.url(f"{name}.json")
        try:
            content = self._storage.read(f"{self.root}/{name}.json")
        except PermissionError as error:
            raise DamagedRecordError(f"{url} cannot be read ({error.strerror}).") from None
        if content is None:
            return None
        try:
            return record_type.model_validate_json(content)
        except ValidationError as error:
            raise DamagedRecordError(f"{url} {_describe_damage(error)}") from None

    def require(self, name: str, record_type: type[Record]) -> Record:
        """Return a record. Raise DamagedRecordError if it is missing or damaged."""
        record = self.read(name, record_type)
        if record is None:
            raise DamagedRecordError(f"{self.url(name)}.json is missing from the store.")
        return record

    def read_if_intact(self, name: str, record_type: type[Record]) -> Record | None:
        """Return a record that can be done without, or None if it is missing or damaged."""
        try:
            return self.read(name, record_type)
        except DamagedRecordError as error:
            log.warning("%s It is passed over.", error)
            return None

    def write(self, name: str, record: BaseModel | dict[str, object]) -> None:
        """Store a record as NAME.json, replacing any earlier one."""
        content = record.model_dump(mode="json") if isinstance(record, BaseModel) else record
        self._storage.write(f"{self.root}/{name}.json", json.dumps(content, indent=1).encode() + b"\n")

    def delete(self, name: str) -> None:
        """Remove a record."""
        self._storage.delete(f"{self.root}/{name}.json")

    def write_page(self, name: str, page: str) -> None:
        """Store a page as NAME.html, replacing any earlier one."""
        self._storage.write(f"{self.root}/{name}.html", page.encode())


def _describe_damage(error: ValidationError) -> str:
    for finding in error.errors():
        if finding["loc"][-1:] == ("format_version",) and isinstance(finding["input"], int):
            return f"has format version {finding['input']}, which only a later nibbleflow can read."
    return f"is damaged, or from a later nibbleflow ({summarize_validation_error(error)})."
