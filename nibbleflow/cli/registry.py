"""push, pull, promote, list and history."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nibbleflow.cli import options
from nibbleflow.cli.output import megabytes, show
from nibbleflow.errors import NibbleflowError, UsageError
from nibbleflow.registry.names import check_name, split_reference
from nibbleflow.settings import PRODUCTION

Reference = Annotated[str, Argument(metavar="NAME@REF", help="REF is a version or an alias.")]


def push(
    folder: Annotated[Path, Argument(help="A model folder.")],
    name: options.Name,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Verify a checkpoint and store it as a version."""
    check_name(name)

    from nibbleflow.checkpoint.manifest import Provenance, build_manifest, read_manifest
    from nibbleflow.checkpoint.verify import verify
    from nibbleflow.registry.registry import Registry

    registry, checkpoint, known = Registry(store), verify(folder), read_manifest(folder)
    manifest = build_manifest(checkpoint, known.provenance if known else Provenance())
    registry.push(folder, name, manifest)
    location = registry.location(name, manifest.version)
    rows = [
        ("Version", f"{name}@{manifest.version}"),
        ("Size", megabytes(manifest.size)),
        ("Checkpoint", location),
    ]
    show(as_json, {"name": name, "version": manifest.version, "checkpoint_url": location}, rows)


def pull(
    reference: Reference,
    out: Annotated[Path, Argument(help="The folder to create.")],
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Copy a stored version into a folder, checking every hash."""
    from nibbleflow.registry.registry import Registry

    (name, selector), registry = split_reference(reference), Registry(store)
    manifest, path = registry.resolve(name, selector), str(out.absolute())
    registry.pull(name, manifest, out)
    rows = [("Version", f"{name}@{manifest.version}"), ("Path", path)]
    show(as_json, {"name": name, "version": manifest.version, "path": path}, rows)


def promote(
    reference: Reference,
    alias: options.Alias = PRODUCTION,
    force: Annotated[bool, Option("--force", help="Even without a passing result.")] = False,
    reason: Annotated[str | None, Option(help="Why; needed with --force, and kept in the history.")] = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Point an alias at a version that has passed the gate."""
    from nibbleflow.registry import promotion
    from nibbleflow.registry.registry import Registry

    if force != (reason is not None):
        raise UsageError("--force and --reason TEXT go together.")
    name, selector = split_reference(reference)
    move = promotion.promote(Registry(store), name, selector, alias, reason)
    show(as_json, {"name": name} | move.model_dump(mode="json"), [[f"{name}@{alias} is now {move.version}"]])


def list_models(
    name: Annotated[str | None, Argument(help="Only this model.")] = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """List stored versions and their aliases."""
    from nibbleflow.registry.registry import Registry

    registry, entries = Registry(store), []
    rows = [["NAME", "VERSION", "SIZE", "RECIPE", "ALIASES"]]
    for model in [name] if name else registry.names():
        aliases = registry.aliases(model)
        moves = [move for alias in aliases.names() if (move := aliases.current(alias))]
        for manifest in registry.versions(model):
            named = [move.alias for move in moves if move.version == manifest.version]
            entry = {"name": model, "version": manifest.version, "bytes": manifest.size, "aliases": named}
            entries.append(entry | manifest.model_dump(include={"weight_version", "provenance"}))
            recipe = manifest.provenance.recipe or ""
            rows.append([model, manifest.version, megabytes(manifest.size), recipe, ", ".join(named)])
    show(
        as_json,
        {"store": registry.url, "versions": entries},
        rows if entries else [[f"Nothing in {registry.url}"]],
    )


def history(
    name: Annotated[str, Argument(help="The model's name in the store.")],
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """List every move of a model's aliases, oldest first."""
    from nibbleflow.registry.registry import Registry

    registry = Registry(store)
    moves = registry.aliases(name).history()
    if not moves and name not in registry.names():
        raise NibbleflowError(f"{name} is not in the store {registry.url}. See `nibbleflow list`.")
    rows = [["TIME (UTC)", "ALIAS", "VERSION", "BY", "REASON"]]
    for move in moves:
        reason = move.reason if move.evidence else f"forced: {move.reason}"
        rows.append([f"{move.time:%Y-%m-%d %H:%M:%S}", move.alias, move.version, move.by, reason])
    show(as_json, {"name": name, "moves": [move.model_dump(mode="json") for move in moves]}, rows)
