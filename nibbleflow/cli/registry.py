"""The commands push, pull, promote, rollback, list, history and gc."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from nibbleflow.cli.options import Json
from nibbleflow.cli.output import megabytes, show
from nibbleflow.lifecycle.options import NAME_HELP, PromoteOptions
from nibbleflow.options.common import AliasOptions, ReferenceOptions, StoreOptions
from nibbleflow.registry.names import check_name, split_reference

if TYPE_CHECKING:
    from nibbleflow.registry.aliases import Move
    from nibbleflow.registry.registry import Registry

Name = Annotated[str, Argument(help=NAME_HELP)]
OnlyName = Annotated[
    str | None, Argument(help="The name of one model. Without it, all models in the store are taken.")
]
VERSIONING_WARNINGS = {  # by whether the store keeps what is deleted
    True: "The bucket is versioned, so no room is freed until a lifecycle rule expires noncurrent versions.",
    None: "The bucket may be versioned. If so, no room is freed until a lifecycle rule expires old versions.",
}


def push(
    folder: Annotated[Path, Argument(help="The folder that holds the model.")],
    name: Annotated[str, Option(help=NAME_HELP, show_default=False)],
    options: StoreOptions,
    resend: Annotated[
        bool, Option("--resend", help="Send every file again, even if the store has it. This repairs damage.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Check a model folder and store it as a version. This neither judges nor promotes it."""
    check_name(name)

    from nibbleflow.checkpoint.verify import manifest_for
    from nibbleflow.registry.registry import Registry

    registry = Registry(options.store)
    manifest = manifest_for(folder)
    registry.push(folder, name, manifest, resend)
    location = registry.location(name, manifest.version)
    rows = [
        ("Version", f"{name}@{manifest.version}"),
        ("Size", megabytes(manifest.size)),
        ("Checkpoint", location),
    ]
    show(as_json, {"name": name, "version": manifest.version, "checkpoint_url": location}, rows)


def pull(
    options: ReferenceOptions,
    out: Annotated[Path, Argument(help="The folder to create. It must be empty if it exists.")],
    as_json: Json = False,
) -> None:
    """Copy a stored version into a folder, and check every file against its hash."""
    from nibbleflow.registry.registry import Registry

    name, selector = split_reference(options.reference)
    registry = Registry(options.store)
    manifest = registry.resolve(name, selector)
    registry.pull(name, manifest, out)
    path = str(out.absolute())
    rows = [("Version", f"{name}@{manifest.version}"), ("Path", path)]
    show(as_json, {"name": name, "version": manifest.version, "path": path}, rows)


def promote(options: PromoteOptions, as_json: Json = False) -> None:
    """Point an alias, such as production, at a version that has passed the gate."""
    from nibbleflow.registry import promotion
    from nibbleflow.registry.registry import Registry

    reason = promotion.check_force_reason(options.force, options.reason)
    name, selector = split_reference(options.reference)
    move = promotion.promote(
        Registry(options.store), name, selector, options.alias, reason, options.only_from
    )
    _show_move(name, move, as_json)


def rollback(
    name: Name,
    options: AliasOptions,
    reason: Annotated[
        str | None, Option(help="Say why the alias goes back. The history keeps this text.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Undo an alias's last promotion. Running engines keep their model until you run a rollout."""
    from nibbleflow.registry import promotion
    from nibbleflow.registry.registry import Registry

    move = promotion.rollback(Registry(options.store), name, options.alias, reason)
    _show_move(name, move, as_json)


def list_models(options: StoreOptions, name: OnlyName = None, as_json: Json = False) -> None:
    """List the stored versions, the newest first, with their aliases and their latest verdicts."""
    from nibbleflow.registry.catalog import list_entries
    from nibbleflow.registry.registry import Registry

    registry = Registry(options.store)
    entries = list_entries(registry, [name] if name else registry.names())
    rows = [["NAME", "VERSION", "DATE (UTC)", "SIZE", "RECIPE", "VERDICT", "ACCURACY", "ALIASES", "SOURCE"]]
    for entry in entries:
        manifest = entry.manifest
        row = [
            entry.name,
            manifest.version,
            f"{entry.time:%Y-%m-%d %H:%M}",
            megabytes(manifest.size),
            manifest.provenance.recipe,
            entry.verdict,
            None if entry.accuracy is None else f"{entry.accuracy:.1%}",
            ", ".join(entry.aliases),
            entry.source,
        ]
        rows.append([cell or "-" for cell in row])
    if not entries:
        rows = [[f"Nothing in {registry.url}"]]
    show(as_json, {"store": registry.url, "versions": [entry.brief() for entry in entries]}, rows)


def history(name: Name, options: StoreOptions, as_json: Json = False) -> None:
    """List every move of a model's aliases, the oldest first, with who made it and why."""
    from nibbleflow.registry.registry import Registry

    registry = Registry(options.store)
    registry.require_name(name)
    moves = registry.aliases(name).history()
    rows = [["TIME (UTC)", "ALIAS", "VERSION", "BY", "EVIDENCE", "REASON"]]
    for move in moves:
        time = f"{move.time:%Y-%m-%d %H:%M:%S}"
        evidence = (move.evidence or "").removeprefix(f"models/{name}/")
        rows.append([time, move.alias, move.version, move.by, evidence, _reason_for(move)])
    show(as_json, {"name": name, "moves": [move.model_dump(mode="json") for move in moves]}, rows)


def collect_garbage(
    options: StoreOptions,
    name: OnlyName = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Say what would be removed, and remove nothing.")
    ] = False,
    keep: Annotated[
        int, Option(min=0, help="Keep the versions that this many rollbacks of each alias would need.")
    ] = 3,
    keep_days: Annotated[
        float, Option(min=0, help="Keep whatever was stored, or had an alias, within this many days.")
    ] = 7,
    as_json: Json = False,
) -> None:
    """Remove unused versions and the answers of old nightly runs. Results, reports and history stay."""
    from nibbleflow.registry.gc import GarbageCollector
    from nibbleflow.registry.registry import Registry

    registry = Registry(options.store)
    if name:
        registry.require_name(name)
    findings = []
    answer_sizes = []
    for model in [name] if name else registry.names():
        findings += GarbageCollector(registry, model, keep, keep_days).run(dry_run)
        answer_sizes += _trim_answers(registry, model, keep_days, dry_run)
    removed = [finding for finding in findings if not finding.kept_because]
    version_bytes = sum(finding.size for finding in removed)
    removal = "would go" if dry_run else "removed"
    rows = []
    for finding in findings:
        fate = f"kept: {finding.kept_because}" if finding.kept_because else removal
        rows.append([f"{finding.name}@{finding.version}", megabytes(finding.size), fate])
    rows.append([f"{len(removed)} version(s)", megabytes(version_bytes), removal])
    if answer_sizes:
        rows.append([f"answers of {len(answer_sizes)} night(s)", megabytes(sum(answer_sizes)), removal])
    keeps_deleted = registry.storage.keeps_deleted() if removed or answer_sizes else False
    warning = VERSIONING_WARNINGS.get(keeps_deleted)
    if warning:
        rows.append(["Warning", "", warning])
    document = {
        "dry_run": dry_run,
        "bytes": 0 if keeps_deleted else version_bytes + sum(answer_sizes),
        "night_answers": len(answer_sizes),
        "warning": warning,
        "removed": [finding._asdict() for finding in removed],
        "kept": [finding._asdict() for finding in findings if finding.kept_because],
    }
    show(as_json, document, rows)


def _trim_answers(registry: "Registry", name: str, keep_days: float, dry_run: bool) -> list[int]:
    from nibbleflow.registry.registry import NIGHT_ANSWERS

    if not registry.documents(name, NIGHT_ANSWERS).names():
        return []

    from nibbleflow.lifecycle.night_records import trim_answers  # imports SciPy

    return trim_answers(registry, name, keep_days, dry_run)


def _show_move(name: str, move: "Move", as_json: bool) -> None:
    document = {"name": name} | move.model_dump(mode="json")
    show(as_json, document, [[f"{name}@{move.alias} is now {move.version}"]])


def _reason_for(move: "Move") -> str:
    if move.restores:
        return f"rollback: {move.reason}"
    return move.reason if move.evidence else f"forced: {move.reason}"
