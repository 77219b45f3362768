"""Aliases, each a numbered log of moves. Creating the next entry locks, moves and records in one step."""

import getpass
import socket
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from nibbleflow.errors import NibbleflowError, summarize_validation_error
from nibbleflow.registry.names import VERSION, check_alias, check_name
from nibbleflow.registry.storage.interface import Storage


class Move(BaseModel):
    """One entry in an alias's log: a promotion or a rollback."""

    format_version: Literal[1] = 1
    alias: str
    number: int  # its position in the alias's log, from 1
    version: str = Field(pattern=f"^{VERSION.pattern}$")
    previous: str | None
    time: datetime
    by: str  # user@host
    reason: str
    evidence: str | None  # the key of the passing result; None for a forced move
    restores: int | None = None  # for a rollback, the number of the promotion that stands again


class MoveCause(NamedTuple):
    """Why an alias is moved. The fields are those of `Move`."""

    reason: str
    evidence: str | None = None
    restores: int | None = None


class Aliases:
    """The aliases of one model."""

    def __init__(self, storage: Storage, name: str) -> None:
        self._storage = storage
        self._name = name
        self._root = f"models/{check_name(name)}/aliases"
        self._cache: dict[str, Move] = {}  # a move never changes

    def names(self) -> list[str]:
        """List the aliases that have been set."""
        return self._storage.folders(self._root)

    def current(self, alias: str) -> Move | None:
        """Return an alias's latest move, or None if it was never set."""
        entries = self._entry_names(alias)
        return self._read(alias, entries[-1]) if entries else None

    def before(self, move: Move) -> Move | None:
        """Return the move before the promotion that `move` is, or restores. A rollback goes back to it."""
        number = (move.restores or move.number) - 1
        return self._read(move.alias, _entry_name(number)) if number else None

    def history(self) -> list[Move]:
        """List the moves of all aliases, oldest first."""
        moves = [self._read(alias, entry) for alias in self.names() for entry in self._entry_names(alias)]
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
        """Append a move to the alias's log. Raise if the alias has moved since `base` was read."""
        time = datetime.now(UTC)
        if base:
            time = max(time, base.time)  # hosts' clocks differ
        move = Move(
            alias=check_alias(alias),
            number=base.number + 1 if base else 1,
            version=version,
            previous=base.version if base else None,
            time=time,
            by=_user_and_host(),
            reason=reason,
            evidence=evidence,
            restores=restores,
        )
        key = f"{self._root}/{alias}/{_entry_name(move.number)}"
        if not self._storage.create(key, move.model_dump_json(indent=2).encode() + b"\n"):
            raise NibbleflowError(
                f"Someone else moved {self._name}@{alias} meanwhile, so it was not moved to {version}. "
                f"See `nibbleflow history {self._name}`."
            )
        return move

    def _entry_names(self, alias: str) -> list[str]:
        """List the files of an alias's log, oldest first."""
        names = self._storage.files(f"{self._root}/{check_alias(alias)}")
        return sorted(name for name in names if name.removesuffix(".json").isdecimal())

    def _read(self, alias: str, entry: str) -> Move:
        key = f"{self._root}/{alias}/{entry}"
        try:
            if key not in self._cache:
                self._cache[key] = Move.model_validate_json(self._storage.read(key) or b"")
            return self._cache[key]
        except ValidationError as error:
            raise NibbleflowError(
                f"{self._storage.url(key)} is damaged, or from a later nibbleflow "
                f"({summarize_validation_error(error)})."
            ) from None


def _entry_name(number: int) -> str:
    return f"{number:08}.json"


def _user_and_host() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user often has no name
        user = "unknown"
    return f"{user}@{socket.gethostname()}"
