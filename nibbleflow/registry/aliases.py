"""An alias is a numbered log of moves. Creating the next entry is lock, move and record at once."""

import getpass
import socket
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from nibbleflow.errors import NibbleflowError, summarize
from nibbleflow.registry.names import VERSION, check_alias, check_name
from nibbleflow.registry.storage.interface import Storage


class Move(BaseModel):
    format_version: Literal[1] = 1
    alias: str
    number: int
    version: str = Field(pattern=f"^{VERSION.pattern}$")
    previous: str | None
    time: datetime
    by: str
    reason: str
    evidence: str | None  # the key of the passing result; None for a forced move
    restores: int | None = None  # for a rollback, the number of the promotion that stands again


class Cause(NamedTuple):
    reason: str
    evidence: str | None = None
    restores: int | None = None


class Aliases:
    def __init__(self, storage: Storage, name: str) -> None:
        self._storage = storage
        self._name = name
        self._root = f"models/{check_name(name)}/aliases"
        self._known: dict[str, Move] = {}  # a move never changes

    def names(self) -> list[str]:
        return self._storage.folders(self._root)

    def current(self, alias: str) -> Move | None:
        entries = self._entries(alias)
        return self._read(alias, entries[-1]) if entries else None

    def before(self, move: Move) -> Move | None:
        """What stood before the promotion that `move` is, or restores."""
        number = (move.restores or move.number) - 1
        return self._read(move.alias, _entry(number)) if number else None

    def history(self) -> list[Move]:
        moves = [self._read(alias, entry) for alias in self.names() for entry in self._entries(alias)]
        return sorted(moves, key=lambda move: (move.time, move.number))

    def move(
        self,
        alias: str,
        version: str,
        base: Move | None,
        reason: str,
        evidence: str | None,
        restores: int | None = None,
    ) -> Move:
        """Fails if the alias has moved since `base` was read."""
        move = Move(
            alias=check_alias(alias),
            number=base.number + 1 if base else 1,
            version=version,
            previous=base.version if base else None,
            time=max(datetime.now(UTC), base.time) if base else datetime.now(UTC),  # hosts' clocks differ
            by=_who(),
            reason=reason,
            evidence=evidence,
            restores=restores,
        )
        key = f"{self._root}/{alias}/{_entry(move.number)}"
        if not self._storage.create(key, move.model_dump_json(indent=2).encode() + b"\n"):
            raise NibbleflowError(
                f"Someone else moved {self._name}@{alias} meanwhile, so it was not moved to {version}. "
                f"See `nibbleflow history {self._name}`."
            )
        return move

    def _entries(self, alias: str) -> list[str]:
        names = self._storage.files(f"{self._root}/{check_alias(alias)}")
        return sorted(name for name in names if name.removesuffix(".json").isdecimal())

    def _read(self, alias: str, entry: str) -> Move:
        key = f"{self._root}/{alias}/{entry}"
        try:
            if key not in self._known:
                self._known[key] = Move.model_validate_json(self._storage.read(key) or b"")
            return self._known[key]
        except ValidationError as error:
            raise NibbleflowError(
                f"{self._storage.url(key)} is damaged, or from a later nibbleflow ({summarize(error)})."
            ) from None


def _entry(number: int) -> str:
    return f"{number:08}.json"


def _who() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user often has no name
        user = "unknown"
    return f"{user}@{socket.gethostname()}"
