"""Writes summaries for Prefect's own pages."""

import logging
import re

from prefect.artifacts import create_link_artifact, create_markdown_artifact, create_table_artifact

from nibbleflow.evaluate import markdown
from nibbleflow.evaluate.gate import Verdict
from nibbleflow.evaluate.results import LabelledRows, Result

log = logging.getLogger(__name__)


def publish_summary(name: str, verdict: Verdict | None, rows: LabelledRows) -> None:
    """Attach the rows to the run as a table, and the verdict as Markdown."""
    key = _artifact_key(name)
    create_table_artifact([{"item": label.strip(), "value": value} for label, value in rows], key=key)
    if verdict:
        blocks = [
            f"# {verdict.outcome.capitalize()}",
            markdown.checks_table(verdict),
            markdown.escape(verdict.warning or ""),
        ]
        create_markdown_artifact(markdown.document(blocks), key=f"{key}-verdict")


def publish_verdict(result: Result, report_link: str) -> None:
    """Log a release's verdict, and attach a link to its report. Prefect stores it, so it is never signed."""
    reference = f"{result.name}@{result.version}"
    log.info("The verdict on %s is %s: %s", reference, result.verdict.outcome.upper(), result.verdict.reason)
    create_link_artifact(
        report_link,
        link_text="Open the report",
        key=_artifact_key(f"release-{result.name}-report"),
        description=f"If the link does not open, run `nibbleflow report {reference} --link`.",
    )


def _artifact_key(name: str) -> str:
    return re.sub("[^a-z0-9]", "-", name.lower())
