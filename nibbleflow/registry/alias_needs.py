"""Works out which versions a model's aliases need, so that gc keeps them."""

import logging
from itertools import pairwise

from nibbleflow.registry.aliases import Aliases, DamagedMove, Move

log = logging.getLogger(__name__)


class AliasNeeds:
    """The versions that aliases name, named recently or could roll back to.

    Where a damaged entry may hide such a version, every version counts as needed.
    """

    def __init__(self, aliases: Aliases, keep: int, recent_since: float) -> None:
        self._aliases = aliases
        self._keep = keep
        self._recent_since = recent_since
        self._reasons: dict[str, str] = {}  # by version
        self._hidden_by: DamagedMove | None = None
        self._last_numbers: dict[str, int] = {}  # by alias
        self._read_logs()

    def reason_to_keep(self, version: str) -> str | None:
        """Say why a version is needed, by the logs as they were last read."""
        if version in self._reasons or not self._hidden_by:
            return self._reasons.get(version)
        return f"move {self._hidden_by.number} of {self._hidden_by.alias} cannot be read, and may need it"

    def refresh(self) -> None:
        """Read the logs again if one has grown. Finding that out takes no longer for a long log."""
        aliases = self._aliases
        if any(aliases.has_entry(alias, self._last_numbers.get(alias, 0) + 1) for alias in aliases.names()):
            self._read_logs()

    def _read_logs(self) -> None:
        logs = [entries for alias in self._aliases.names() if (entries := self._aliases.entries(alias))]
        self._last_numbers = {entries[-1].alias: entries[-1].number for entries in logs}
        self._reasons = {}
        self._hidden_by = None
        # The strongest reason comes last, and replaces the others.
        for entries in logs:
            self._note_recent(entries)
        for entries in logs:
            self._note_rollbacks(entries)
        for entries in logs:
            self._note(entries[-1], f"it is {entries[-1].alias}")
        for entries in logs:
            for entry in entries:
                if isinstance(entry, DamagedMove):
                    log.warning("%s gc keeps whatever that move may need.", entry.problem)

    def _note_recent(self, entries: list[Move | DamagedMove]) -> None:
        """Note each entry that was replaced recently. A damaged one is no later than the next sound one."""
        is_recent = True
        for entry, successor in reversed(list(pairwise(entries))):
            if isinstance(successor, Move):
                is_recent = successor.time.timestamp() > self._recent_since
            if is_recent:
                self._note(entry, f"recently {entry.alias}")

    def _note_rollbacks(self, entries: list[Move | DamagedMove]) -> None:
        by_number = {entry.number: entry for entry in entries}
        entry = entries[-1]
        for _ in range(self._keep):
            if isinstance(entry, DamagedMove):
                return
            number = (entry.restores or entry.number) - 1
            if not number:
                return
            entry = by_number.get(number, DamagedMove(entry.alias, number, "It is missing."))
            self._note(entry, f"a rollback of {entry.alias} may need it")

    def _note(self, entry: Move | DamagedMove, reason: str) -> None:
        if isinstance(entry, Move):
            self._reasons[entry.version] = reason
        else:
            self._hidden_by = entry
