"""Summaries for Prefect's own pages."""

import re

from prefect.artifacts import create_markdown_artifact, create_table_artifact

from nibbleflow.evaluate.gate import Verdict
from nibbleflow.evaluate.results import Rows


def publish_summary(name: str, verdict: Verdict | None, rows: Rows) -> None:
    key = re.sub("[^a-z0-9]", "-", name.lower())
    create_table_artifact([{"item": label.strip(), "value": value} for label, value in rows], key=key)
    if verdict:
        checks = (f"- **{check.outcome}**: {_literal(check.reason)}" for check in verdict.checks)
        lines = [f"# {verdict.outcome.capitalize()}", "", *checks, "", _literal(verdict.warning or "")]
        create_markdown_artifact("\n".join(lines), key=f"{key}-verdict")


def _literal(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&!#|~]", r"\\\g<0>", " ".join(text.split()))
