"""Writes a verdict and its facts as Markdown, in which users' text stays text."""

import re
from collections.abc import Iterable, Sequence

from nibbleflow.evaluate.gate import Verdict
from nibbleflow.evaluate.results import Release

# Words and numbers that mean nothing to any renderer. GitHub links what looks like a commit or like GH-1.
PLAIN_WORD = re.compile(
    r"""
    (?! \(? (www\. | [0-9a-f]{7}) )
    \(? ( [^\W_]+ (['-] [^\W\d_] [^\W_]*)* | [-+]? \d+ ([.,]\d+)* %? ) [,.;:)]*
    """,
    re.VERBOSE | re.IGNORECASE,
)
LIST_MARKER = re.compile(r"\d+[.)]")
ENTITIES = {"|": "&#124;", "`": "&#96;"}  # renderers disagree on these two inside a table's code spans


def summary_markdown(release: Release) -> str:
    """Summarize a release for a pull request: its verdict, its checks, its facts and what to try next."""
    result = release.result
    verdict = result.verdict
    # The first rows are the outcome and the checks, which have a heading and a table of their own.
    rows = release.summary()[1 + len(verdict.checks) :]
    facts = [row for row in rows if row not in result.advice_rows() and row[1] != release.promote_command]
    blocks = [
        f"## {verdict.outcome.capitalize()}: {escape(f'{result.name}@{result.version}')}",
        checks_table(verdict),
        table(("Item", "Value"), facts),
    ]
    if verdict.next_reason:
        blocks.append(escape(verdict.next_reason))
    if verdict.next_command:
        blocks += ["Try this next:", code_block(verdict.next_command)]
    if release.promote_command:
        blocks += ["It has not been promoted. This command does that:", code_block(release.promote_command)]
    return document(blocks)


def checks_table(verdict: Verdict) -> str:
    """List each check with its outcome and reason. A verdict of format version 1 has only one reason."""
    rows = [(check.name, check.outcome, check.reason) for check in verdict.checks]
    return table(("Check", "Outcome", "Evidence"), rows or [("accuracy", verdict.outcome, verdict.reason)])


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Write a table whose cells are all plain text."""
    lines = ["| " + " | ".join(map(escape, row)) + " |" for row in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


def code_block(text: str, language: str = "sh") -> str:
    """Put text inside a fence that is longer than any run of backticks in it."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}{language}\n{text}\n{fence}"


def document(blocks: Iterable[str]) -> str:
    """Join headings, paragraphs and tables, and leave out those that are empty."""
    return "\n\n".join(filter(None, blocks)) + "\n"


def escape(text: str) -> str:
    """Write any text as one line that is shown as it is, in a heading, a paragraph or a table's cell.

    Every word that is not plain goes into a code span. Backslashes would not do, because GitHub finds
    mentions, references and addresses after it has removed them.
    """
    words = "".join(character if character.isprintable() else " " for character in text).split()
    escaped = [word if PLAIN_WORD.fullmatch(word) else _code_spans(word) for word in words]
    if words and LIST_MARKER.fullmatch(words[0]):
        escaped[0] = _code_spans(words[0])
    return " ".join(escaped)


def _code_spans(word: str) -> str:
    stem = word.rstrip(",.;") or word  # the sentence's punctuation is no part of a name
    parts = filter(None, re.split("([|`])", stem))
    return "".join(ENTITIES.get(part, f"`{part}`") for part in parts) + word[len(stem) :]
