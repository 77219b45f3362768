"""Writes summaries for Prefect's own pages."""

import re

from prefect.artifacts import create_markdown_artifact, create_table_artifact

from nibbleflow.evaluate.gate import Verdict
from nibbleflow.evaluate.results import LabelledRows


def publish_summary(name: str, verdict: Verdict | None, rows: LabelledRows) -> None:
    """Attach the rows to the run as a table, and the verdict as Markdown."""
    key = re.sub("[^a-z0-9]", "-", name.lower())
    create_table_artifact([{"item": label.strip(), "value": value} for label, value in rows], key=key)
    if verdict:
        checks = (f"- **{check.outcome}**: {_escape_markdown(check.reason)}" for check in verdict.checks)
        lines = [
            f"# {verdict.outcome.capitalize()}",
            "",
            *checks,
            "",
            _escape_markdown(verdict.warning or ""),
        ]
        create_markdown_artifact("\n".join(lines), key=f"{key}-verdict")


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&!#|~]", r"\\\g<0>", " ".join(text.split()))
