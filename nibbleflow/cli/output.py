"""Results go to standard output, as aligned text or one JSON document."""

import json
from collections.abc import Sequence
from typing import Any


def show(as_json: bool, document: Any, rows: Sequence[Sequence[str]]) -> None:
    """Print the document if JSON was asked for, or else the rows."""
    print(json.dumps(document, indent=2) if as_json else table(rows))


def table(rows: Sequence[Sequence[str]]) -> str:
    """Align rows in columns. Lines are never wrapped, so that paths can be copied."""
    cells = [[_printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def megabytes(size: int) -> str:
    """Write a number of bytes in MB."""
    return f"{size / 1e6:,.1f} MB"


def _printable(text: str) -> str:
    """Blank out control characters, so that stored text cannot drive the terminal or forge a row."""
    return "".join(character if character.isprintable() else " " for character in text)
