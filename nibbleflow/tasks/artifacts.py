"""Writes summaries for Prefect's own pages."""

import re

from prefect.artifacts import create_markdown_artifact, create_table_artifact

from nibbleflow.evaluate import markdown
from nibbleflow.evaluate.gate import Verdict
from nibbleflow.evaluate.results import LabelledRows


def publish_summary(name: str, verdict: Verdict | None, rows: LabelledRows) -> None:
    """Attach the rows to the run as a table, and the verdict as Markdown."""
    key = re.sub("[^a-z0-9]", "-", name.lower())
    create_table_artifact([{"item": label.strip(), "value": value} for label, value in rows], key=key)
    if verdict:
        blocks = [
            f"# {verdict.outcome.capitalize()}",
            markdown.checks_table(verdict),
            markdown.escape(verdict.warning or ""),
        ]
        create_markdown_artifact(markdown.document(blocks), key=f"{key}-verdict")
