"""The rules by which an alias moves."""

from pydantic import BaseModel

from nibbleflow.errors import NibbleflowError, UsageError
from nibbleflow.registry.aliases import Cause, Move
from nibbleflow.registry.registry import Registry

UNSET = "none"


class _Verdict(BaseModel):
    outcome: str


class _Handover(BaseModel):
    production: str | None


class _Result(BaseModel):
    """As much of a stored result as a promotion needs."""

    verdict: _Verdict
    reload: _Handover


def forced_because(force: bool, reason: str | None) -> str | None:
    if force != (reason is not None):
        raise UsageError("--force and --reason TEXT go together.")
    return reason


def promote(
    registry: Registry,
    name: str,
    selector: str,
    alias: str,
    forced_because: str | None = None,
    only_from: str | None = None,
) -> Move:
    """Needs a pass against the version that the alias names now, or else a reason."""
    if forced_because is not None and not forced_because.strip():
        raise UsageError("A forced promotion needs a reason.")
    version = registry.resolve(name, selector).version
    base = registry.aliases(name).current(alias)
    if base and base.version == version:
        return base
    if only_from not in (None, current := base.version if base else UNSET):
        raise NibbleflowError(f"{name}@{alias} is at {current}, not {only_from}, so it was not moved.")
    if forced_because is not None:
        return move(registry, name, alias, version, base, Cause(forced_because))
    evidence = _pass_against(registry, name, version, base)
    return move(registry, name, alias, version, base, Cause("passed the gate", evidence))


def rollback(registry: Registry, name: str, alias: str, reason: str | None = None) -> Move:
    """Undoes the last promotion that still stands, so a second rollback goes further back."""
    aliases = registry.aliases(name)
    if not (base := aliases.current(alias)):
        raise NibbleflowError(f"{name}@{alias} is not set in the store {registry.url}.")
    if not (earlier := aliases.before(base)):
        raise NibbleflowError(f"{name}@{alias} has no earlier version to go back to.")
    cause = Cause(reason or f"back from {base.version}", earlier.evidence, earlier.restores or earlier.number)
    return move(registry, name, alias, earlier.version, base, cause)


def move(registry: Registry, name: str, alias: str, version: str, base: Move | None, cause: Cause) -> Move:
    """From `base` only, and only to a version that is whole. Safe to try again."""
    aliases = registry.aliases(name)
    with registry.marks(name, version).pinned():
        registry.require_whole(name, registry.resolve(name, version))
        current = aliases.current(alias)
        if current and current.version == version and not cause.restores:
            is_mine = cause.evidence and current.evidence == cause.evidence  # by a try whose reply was lost
            if current == base or is_mine:
                return current
        return aliases.move(alias, version, base, *cause)


def _pass_against(registry: Registry, name: str, version: str, base: Move | None) -> str:
    """The key of the evidence. A pass counts only while no later result has contradicted it."""
    kept = registry.results(name, version)
    remedy = "or add --force --reason TEXT."
    names = kept.names()[::-1]
    for result_name in names:
        if (result := kept.require(result_name, _Result)).verdict.outcome != "pass":
            break
        if not base or result.reload.production == base.version:
            return f"{kept.root}/{result_name}.json"
    if base and names and kept.require(names[0], _Result).verdict.outcome == "pass":
        raise NibbleflowError(
            f"{name}@{version} has not passed the gate against {base.version}, which {base.alias} names now. "
            f"Release it again with --alias {base.alias}, which reuses what it can, {remedy}"
        )
    raise NibbleflowError(
        f"The latest result of {name}@{version} is not a pass, or it has none. Release it, {remedy}"
    )
