"""The commands show, report and publish."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from nibbleflow.cli.options import Json, Token, use_token
from nibbleflow.cli.output import megabytes, show
from nibbleflow.errors import NibbleflowError, UsageError
from nibbleflow.options.common import ReferenceOptions
from nibbleflow.registry.names import VERSION, split_reference

if TYPE_CHECKING:
    from nibbleflow.registry.catalog import CatalogEntry
    from nibbleflow.registry.registry import Registry

log = logging.getLogger(__name__)
LINK_SECONDS = 24 * 3600


def show_version(options: ReferenceOptions, as_json: Json = False) -> None:
    """Show a stored version, its aliases, where it came from, and its latest verdict."""
    from nibbleflow.evaluate.results import Result
    from nibbleflow.registry.catalog import UNREADABLE, find_entry, latest_report
    from nibbleflow.registry.registry import Registry

    name, selector = split_reference(options.reference)
    registry = Registry(options.store)
    entry = find_entry(registry, name, selector)
    version = entry.manifest.version
    results = registry.results(name, version)
    result = None
    if entry.result_name and entry.verdict != UNREADABLE:
        result = results.read_if_intact(entry.result_name, Result)
        if result is None:
            entry = entry._replace(verdict=UNREADABLE, accuracy=None)
    report_key = latest_report(registry, name, version)
    urls = {
        "checkpoint_url": registry.location(name, version),
        "result_url": entry.result_name and results.url(f"{entry.result_name}.json"),
        "report_url": report_key and registry.storage.url(report_key),
    }
    rows = _version_rows(entry)
    if result:
        rows += result.verdict_rows() + result.fact_rows()
    else:
        rows += _provenance_rows(entry)
        rows.append(("Verdict", entry.verdict or "none, because no release has judged this version"))
    labels = ("Checkpoint", "Results", "Report")
    rows += [(label, url) for label, url in zip(labels, urls.values(), strict=True) if url]
    if result:
        rows += result.advice_rows()
    show(as_json, entry.brief() | urls | {"result": result and result.brief()}, rows)


def report(
    options: ReferenceOptions,
    out: Annotated[Path | None, Argument(help="The HTML file to write, or a folder to put it in.")] = None,
    link: Annotated[
        bool,
        Option("--link", help="Print a link instead. On S3, anyone who has it can open the page for a day."),
    ] = False,
    trend: Annotated[
        bool, Option("--trend", help="Take the page that shows the alias's nightly runs, not the report.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Copy the latest report on a version into a file, or print a link that opens it in a browser."""
    if link == (out is not None):
        raise UsageError("Give either the file to write or --link.")
    name, selector = split_reference(options.reference)

    from nibbleflow.registry.registry import Registry

    registry = Registry(options.store)
    registry.require_name(name)
    key = _trend_key(registry, name, selector) if trend else _report_key(registry, name, selector)
    document = {"name": name, "report_url": registry.storage.url(key)}
    if out is None:
        address = registry.storage.link(key, LINK_SECONDS)
        show(as_json, document | {"link": address}, [[address]])
        return
    if out.is_dir():
        out /= f"{name}-{selector}{'-trend' if trend else ''}.html"
    out.parent.mkdir(parents=True, exist_ok=True)
    registry.storage.download(key, out)
    path = str(out.absolute())
    show(as_json, document | {"path": path}, [[path]])


def publish(
    options: ReferenceOptions,
    repo_id: Annotated[str, Argument(metavar="REPO", help="The repository on the hub, as OWNER/MODEL.")],
    public: Annotated[
        bool,
        Option("--public", help="Let everybody see the model. Without it, the repository must be private."),
    ] = False,
    licence: Annotated[
        str | None,
        Option(
            "--license", help="The licence's id on the hub, such as mit. Without it, the source's is taken."
        ),
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Publish a version that has not passed the gate. Its card will say so.")
    ] = False,
    as_is: Annotated[
        bool,
        Option("--as-is", help="Publish the version's files even if they seem to hold something private."),
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the version and print its card, but upload nothing.")
    ] = False,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Upload a stored version to the Hugging Face hub, with a model card of its recipe and its evidence."""
    name, selector = split_reference(options.reference)
    use_token(token)

    from nibbleflow.files.hub_upload import check_repo_id, require_token

    check_repo_id(repo_id)
    if not dry_run:
        require_token()  # before the version is downloaded and hashed

    from nibbleflow.lifecycle.publishing.publication import Publication, PublishRequest
    from nibbleflow.registry.registry import Registry

    request = PublishRequest(
        name=name,
        selector=selector,
        repo_id=repo_id,
        public=public,
        force=force,
        as_is=as_is,
        licence=licence,
    )
    publication = Publication(Registry(options.store), request)
    document = {
        "name": name,
        "version": publication.manifest.version,
        "repo": repo_id,
        "verdict": publication.verdict,
        "dry_run": dry_run,
    }
    if dry_run:
        card = publication.card()
        show(as_json, document | {"card": card}, [[line] for line in card.splitlines()])
        return
    upload = publication.upload()
    rows = [
        ("Version", publication.reference),
        ("Verdict", publication.verdict or "none"),
        ("Repository", f"{upload.url} ({'private' if upload.private else 'public'})"),
        ("Commit", upload.commit if upload.changed else f"{upload.commit}, which held all of it already"),
    ]
    if upload.removed:
        rows.append(("Removed", ", ".join(upload.removed)))
    show(as_json, document | upload._asdict(), rows)


def _report_key(registry: "Registry", name: str, selector: str) -> str:
    from nibbleflow.registry.catalog import latest_report

    # A version's reports outlast its files, which gc may have removed.
    version = selector if VERSION.fullmatch(selector) else registry.resolve(name, selector).version
    key = latest_report(registry, name, version)
    result_names = registry.results(name, version).timeline()
    if key is None and result_names:
        raise NibbleflowError(
            f"{name}@{version} has a result, but no report was stored with it. "
            f"`nibbleflow show {name}@{version}` prints its verdict."
        )
    if key is None:
        registry.resolve(name, version)
        raise NibbleflowError(f"{name}@{version} has no report, because no release has judged it.")
    if result_names and result_names[-1] > Path(key).stem:
        log.warning("The latest result of %s@%s has no report, so this is an earlier one.", name, version)
    return key


def _trend_key(registry: "Registry", name: str, alias: str) -> str:
    from nibbleflow.registry.registry import NIGHTS, trend_name

    if VERSION.fullmatch(alias):
        raise UsageError(f"A trend page belongs to an alias, such as {name}@production.")
    root = registry.documents(name, NIGHTS).root
    file = f"{trend_name(alias)}.html"
    if file not in registry.storage.files(root):
        raise NibbleflowError(f"{name}@{alias} has no trend page yet. `nibbleflow nightly` writes it.")
    return f"{root}/{file}"


def _version_rows(entry: "CatalogEntry") -> list[tuple[str, str]]:
    provenance = entry.manifest.provenance
    rows = [
        ("Version", f"{entry.name}@{entry.manifest.version}"),
        ("Aliases", ", ".join(entry.aliases) or "none"),
        ("Date", f"{entry.time:%Y-%m-%d %H:%M} UTC"),
        ("Size", megabytes(entry.manifest.size)),
    ]
    if calibration := provenance.calibration:
        rows.append(("Calibration", f"{calibration.get('name')}, {calibration.get('tokens')} tokens"))
    if provenance.libraries:
        rows.append(("Made with", ", ".join(map(" ".join, provenance.libraries.items()))))
    return rows + [("Note", note) for note in provenance.notes]


def _provenance_rows(entry: "CatalogEntry") -> list[tuple[str, str]]:
    """Say what the manifest knows of the facts that a result would give."""
    provenance = entry.manifest.provenance
    rows = []
    if provenance.source:
        commit = f" at {provenance.source_commit[:12]}" if provenance.source_commit else ""
        rows.append(("Model", provenance.source + commit))
    if provenance.lineage:
        rows += provenance.lineage.rows()
    if provenance.export:
        rows.append(("Candidate", str(provenance.export)))
    if provenance.recipe:
        rows.append(("Recipe", provenance.recipe))
    return rows
