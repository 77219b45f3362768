"""Aliases, each a numbered log of moves. Creating the next entry locks, moves and records in one step."""

import getpass
import logging
import re
import socket
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import AwareDatetime, BaseModel, Field

from nibbleflow.errors import NibbleflowError
from nibbleflow.registry.documents import DamagedRecordError, Documents
from nibbleflow.registry.names import VERSION, check_alias, check_name, without_strays
from nibbleflow.registry.storage.interface import Storage

log = logging.getLogger(__name__)
ENTRY = re.compile(r"(?!0{8})[0-9]{8}\.json")


class AliasMovedError(NibbleflowError):
    """Raised when someone else has moved an alias first."""


class Move(BaseModel):
    """One entry in an alias's log: a promotion or a rollback."""

    format_version: Literal[1] = 1
    alias: str
    number: int  # its position in the alias's log, from 1
    version: str = Field(pattern=f"^{VERSION.pattern}$")
    previous: str | None
    time: AwareDatetime
    by: str  # user@host
    reason: str
    evidence: str | None  # the key of the passing result; None for a forced move
    restores: int | None = None  # for a rollback, the number of the promotion that stands again


class MoveCause(NamedTuple):
    """Why an alias is moved. The fields are those of `Move`."""

    reason: str
    evidence: str | None = None
    restores: int | None = None


class DamagedMove(NamedTuple):
    """An entry in an alias's log that cannot be read."""

    alias: str
    number: int
    problem: str


class Aliases:
    """The aliases of one model."""

    def __init__(self, storage: Storage, name: str) -> None:
        self._storage = storage
        self._name = name
        self._root = f"models/{check_name(name)}/aliases"
        self._cache: dict[tuple[str, int], Move] = {}  # a move never changes

    def names(self) -> list[str]:
        """List the aliases that have been set."""
        folders = without_strays(self._storage.folders(self._root), self._storage.url(self._root))
        return [folder for folder in folders if not VERSION.fullmatch(folder)]

    def current(self, alias: str) -> Move | None:
        """Return an alias's latest move, or None if it was never set. Raise if that move cannot be read."""
        entry = self.last_entry(alias)
        return self._require_intact(entry) if entry else None

    def last_entry(self, alias: str) -> Move | DamagedMove | None:
        """Return the last entry of an alias's log, or None if it has none."""
        numbers = self._numbers(alias)
        return self._read(alias, numbers[-1]) if numbers else None

    def before(self, move: Move) -> Move | None:
        """Return the move before the promotion that `move` is, or restores. A rollback goes back to it."""
        number = (move.restores or move.number) - 1
        return self._require_intact(self._read(move.alias, number)) if number else None

    def entries(self, alias: str) -> list[Move | DamagedMove]:
        """List an alias's log, oldest first. The first number of each gap counts as a damaged entry."""
        numbers = set(self._numbers(alias))
        last = max(numbers, default=0)
        numbers |= {number + 1 for number in (0, *numbers) if number < last}
        return [self._read(alias, number) for number in sorted(numbers)]

    def has_entry(self, alias: str, number: int) -> bool:
        """Say whether an alias's log has this entry, without listing the log."""
        return self._storage.read(self._key(alias, number)) is not None

    def history(self) -> list[Move]:
        """List the moves of all aliases, oldest first, with a warning for each that cannot be read."""
        moves = []
        for alias in self.names():
            for entry in self.entries(alias):
                if isinstance(entry, Move):
                    moves.append(entry)
                else:
                    log.warning("%s It is passed over.", entry.problem)
        return sorted(moves, key=lambda move: (move.time, move.number))

    def move(
        self,
        alias: str,
        version: str,
        base: Move | DamagedMove | None,
        reason: str,
        evidence: str | None,
        restores: int | None = None,
    ) -> Move:
        """Append a move to the alias's log. Raise AliasMovedError if it has moved since `base` was read."""
        time = datetime.now(UTC)
        previous = None
        if isinstance(base, Move):
            time = max(time, base.time)  # hosts' clocks differ
            previous = base.version
        move = Move(
            alias=check_alias(alias),
            number=base.number + 1 if base else 1,
            version=version,
            previous=previous,
            time=time,
            by=_user_and_host(),
            reason=reason,
            evidence=evidence,
            restores=restores,
        )
        content = move.model_dump_json(indent=2).encode() + b"\n"
        if not self._storage.create(self._key(alias, move.number), content):
            raise AliasMovedError(
                f"Someone else moved {self._name}@{alias} meanwhile, so it was not moved to {version}. "
                f"See `nibbleflow history {self._name}`."
            )
        return move

    def _numbers(self, alias: str) -> list[int]:
        """List the numbers of the entries that an alias's log has, in order."""
        names = self._storage.files(f"{self._root}/{check_alias(alias)}")
        return sorted(int(Path(name).stem) for name in names if ENTRY.fullmatch(name))

    def _key(self, alias: str, number: int) -> str:
        return f"{self._root}/{alias}/{number:08}.json"

    def _read(self, alias: str, number: int) -> Move | DamagedMove:
        if move := self._cache.get((alias, number)):
            return move
        try:
            move = Documents(self._storage, f"{self._root}/{alias}").require(f"{number:08}", Move)
        except DamagedRecordError as error:
            return DamagedMove(alias, number, str(error))
        if move.number != number:
            url = self._storage.url(self._key(alias, number))
            return DamagedMove(alias, number, f"{url} is damaged: it holds move {move.number}.")
        # The folder decides, since it may have been copied or renamed by hand.
        self._cache[alias, number] = move.model_copy(update={"alias": alias})
        return self._cache[alias, number]

    def _require_intact(self, entry: Move | DamagedMove) -> Move:
        if isinstance(entry, Move):
            return entry
        raise DamagedRecordError(
            f"{entry.problem} See `nibbleflow history {self._name}`, and set the alias with "
            f"`nibbleflow promote {self._name}@VERSION --alias {entry.alias} --force --reason TEXT`."
        )


def _user_and_host() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user often has no name
        user = "unknown"
    return f"{user}@{socket.gethostname()}"
