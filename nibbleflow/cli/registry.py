"""push, pull, promote, rollback, list, history and gc."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nibbleflow.cli import options
from nibbleflow.cli.output import megabytes, show
from nibbleflow.registry.names import check_name, split_reference
from nibbleflow.settings import PRODUCTION


def push(
    folder: Annotated[Path, Argument(help="A model folder.")],
    name: options.Name,
    resend: Annotated[bool, Option("--resend", help="Also the files that the store seems to hold.")] = False,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Verify a checkpoint and store it as a version."""
    check_name(name)

    from nibbleflow.checkpoint.verify import manifest_for
    from nibbleflow.registry.registry import Registry

    registry = Registry(store)
    registry.push(folder, name, manifest := manifest_for(folder), resend)
    location = registry.location(name, manifest.version)
    rows = [
        ("Version", f"{name}@{manifest.version}"),
        ("Size", megabytes(manifest.size)),
        ("Checkpoint", location),
    ]
    show(as_json, {"name": name, "version": manifest.version, "checkpoint_url": location}, rows)


def pull(
    reference: options.Reference,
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
    reference: options.Reference,
    alias: options.Alias = PRODUCTION,
    force: Annotated[bool, Option("--force", help="Even without a passing result.")] = False,
    reason: Annotated[str | None, Option(help="Why; needed with --force, and kept in the history.")] = None,
    only_from: Annotated[
        str | None, Option("--from", help="Only if the alias is at this version, or at `none`.")
    ] = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Point an alias at a version that has passed the gate."""
    from nibbleflow.registry import promotion
    from nibbleflow.registry.registry import Registry

    because, (name, selector) = promotion.forced_because(force, reason), split_reference(reference)
    move = promotion.promote(Registry(store), name, selector, alias, because, only_from)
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
    registry.require_name(name)
    moves = registry.aliases(name).history()
    rows = [["TIME (UTC)", "ALIAS", "VERSION", "BY", "EVIDENCE", "REASON"]]
    for move in moves:
        kind = "rollback: " if move.restores else "" if move.evidence else "forced: "
        evidence = move.evidence.removeprefix(f"models/{name}/") if move.evidence else ""
        rows.append(
            [
                f"{move.time:%Y-%m-%d %H:%M:%S}",
                move.alias,
                move.version,
                move.by,
                evidence,
                kind + move.reason,
            ]
        )
    show(as_json, {"name": name, "moves": [move.model_dump(mode="json") for move in moves]}, rows)


def rollback(
    name: Annotated[str, Argument(help="The model's name in the store.")],
    alias: options.Alias = PRODUCTION,
    reason: Annotated[str | None, Option(help="Why; kept in the history.")] = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Undo an alias's last promotion. Running engines stay as they are until a rollout."""
    from nibbleflow.registry import promotion
    from nibbleflow.registry.registry import Registry

    move = promotion.rollback(Registry(store), name, alias, reason)
    show(as_json, {"name": name} | move.model_dump(mode="json"), [[f"{name}@{alias} is now {move.version}"]])


def collect(
    name: Annotated[str | None, Argument(help="Only this model.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be removed.")] = False,
    keep: Annotated[int, Option(min=0, help="Rollbacks of each alias that must stay possible.")] = 3,
    keep_days: Annotated[float, Option(min=0, help="Keep all that was stored or aliased this recently.")] = 7,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Remove the versions that nothing needs. Their results and history stay."""
    from nibbleflow.registry.gc import Collector
    from nibbleflow.registry.registry import Registry

    registry = Registry(store)
    if name:
        registry.require_name(name)
    models = [name] if name else registry.names()
    findings = [
        found for model in models for found in Collector(registry, model, keep, keep_days).run(dry_run)
    ]
    gone, done = [found for found in findings if not found.kept_because], "would go" if dry_run else "removed"
    rows = [
        [
            f"{found.name}@{found.version}",
            megabytes(found.size),
            f"kept: {found.kept_because}" if found.kept_because else done,
        ]
        for found in findings
    ]
    freed = sum(found.size for found in gone)
    document = {"dry_run": dry_run, "bytes": freed, "removed": [found._asdict() for found in gone]}
    document["kept"] = [found._asdict() for found in findings if found.kept_because]
    show(as_json, document, [*rows, [f"{len(gone)} version(s)", megabytes(freed), done]])
