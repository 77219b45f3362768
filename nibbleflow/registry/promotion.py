"""The rules by which an alias moves."""

import logging
from typing import Literal

from pydantic import BaseModel

from nibbleflow.errors import NibbleflowError, UsageError
from nibbleflow.registry.aliases import AliasMovedError, DamagedMove, Move, MoveCause
from nibbleflow.registry.documents import DamagedRecordError
from nibbleflow.registry.registry import Registry

ResultFormat = Literal[1, 2, 3]
log = logging.getLogger(__name__)
UNSET = "none"  # what --from calls an alias that was never set


class _Verdict(BaseModel):
    """The part of a stored verdict that a promotion needs."""

    outcome: str


class _Reload(BaseModel):
    """The part of a stored reload record that a promotion needs."""

    production: str | None


class _Result(BaseModel):
    """The part of a stored result that a promotion needs."""

    format_version: ResultFormat = 2
    verdict: _Verdict
    reload: _Reload


def check_force_reason(force: bool, reason: str | None) -> str | None:
    """Return the reason for a forced promotion, or None. Raise unless both flags or neither were given."""
    if force != (reason is not None):
        raise UsageError("--force and --reason TEXT go together.")
    return reason


def promote(
    registry: Registry,
    name: str,
    selector: str,
    alias: str,
    force_reason: str | None = None,
    only_from: str | None = None,
) -> Move:
    """Point an alias at a version, and return the move.

    The version must have passed the gate against the one that the alias names now, unless a reason is
    given in `force_reason`. With `only_from`, the alias must be at that version.
    """
    if force_reason is not None and not force_reason.strip():
        raise UsageError("A forced promotion needs a reason.")
    version = registry.resolve(name, selector).version
    aliases = registry.aliases(name)
    last = aliases.last_entry(alias)
    if isinstance(last, DamagedMove) and force_reason is not None and only_from is None:
        log.warning("%s The alias is set anew.", last.problem)
        return move(registry, name, alias, version, last, MoveCause(force_reason))
    base = aliases.current(alias)
    if base and base.version == version:
        return base
    current = base.version if base else UNSET
    if only_from not in (None, current):
        raise NibbleflowError(f"{name}@{alias} is at {current}, not {only_from}, so it was not moved.")
    if force_reason is not None:
        return move(registry, name, alias, version, base, MoveCause(force_reason))
    evidence = _find_passing_result(registry, name, version, base)
    return move(registry, name, alias, version, base, MoveCause("passed the gate", evidence))


def rollback(registry: Registry, name: str, alias: str, reason: str | None = None) -> Move:
    """Undo the last promotion that still stands, so that a second rollback goes further back."""
    aliases = registry.aliases(name)
    base = aliases.current(alias)
    if not base:
        raise NibbleflowError(f"{name}@{alias} is not set in the store {registry.url}.")
    earlier = aliases.before(base)
    if not earlier:
        raise NibbleflowError(f"{name}@{alias} has no earlier version to go back to.")
    cause = MoveCause(
        reason=reason or f"back from {base.version}",
        evidence=earlier.evidence,
        restores=earlier.restores or earlier.number,
    )
    return move(registry, name, alias, earlier.version, base, cause)


def move(
    registry: Registry, name: str, alias: str, version: str, base: Move | DamagedMove | None, cause: MoveCause
) -> Move:
    """Move an alias, but only from `base` and only to a complete version. It is safe to retry."""
    aliases = registry.aliases(name)

    def equal_move() -> Move | None:
        """Find this move already made: by an equal release, or by an attempt whose reply was lost."""
        last = aliases.last_entry(alias)
        return last if isinstance(last, Move) and last.version == version and not cause.restores else None

    with registry.marks(name, version).pinned():
        registry.require_complete(name, registry.resolve(name, version))
        try:
            return equal_move() or aliases.move(alias, version, base, *cause)
        except AliasMovedError:
            if made := equal_move():
                return made
            raise


def _find_passing_result(registry: Registry, name: str, version: str, base: Move | None) -> str:
    """Return the key of a result in which the version passed against `base`, or raise.

    A pass counts only while no later result has contradicted it.
    """
    results = registry.results(name, version)
    remedy = "or add --force --reason TEXT."
    has_passed = False
    for result_name in reversed(results.timeline()):
        try:
            result = results.require(result_name, _Result)
        except DamagedRecordError as error:
            raise DamagedRecordError(
                f"{error} It may not be a pass. Release {name}@{version} again, {remedy}"
            ) from None
        if result.verdict.outcome != "pass":
            break
        if not base or result.reload.production == base.version:
            return f"{results.root}/{result_name}.json"
        has_passed = True
    if base and has_passed:
        raise NibbleflowError(
            f"{name}@{version} has not passed the gate against {base.version}, which {base.alias} names now. "
            f"Release it again with --alias {base.alias}, which reuses what it can, {remedy}"
        )
    raise NibbleflowError(
        f"The latest result of {name}@{version} is not a pass, or it has none. Release it, {remedy}"
    )
